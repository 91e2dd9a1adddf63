"""The HTTP routes. They check the key, validate and hand over; the ingress itself loads no model."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from branchwise.contract.answers import Wire
from branchwise.contract.costs import REVIEW
from branchwise.contract.json import as_text
from branchwise.contract.requests import BatchRequest, QuestionsDocument, WireRequest
from branchwise.decision.explain import SpanSearch, require_explainable
from branchwise.errors import InputError
from branchwise.formats.decision_log import Outcomes, new_request_id
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.rendering import Query
from branchwise.remote.address import SDK_DEFAULT_MODEL
from branchwise_serve import console
from branchwise_serve.ingress import openapi
from branchwise_serve.ingress.body import Reader, check_batch
from branchwise_serve.ingress.call import ARRIVED, Call, Headers, JsonReply
from branchwise_serve.ingress.decision_log import DecisionLogger, OutcomeWriter
from branchwise_serve.ingress.dispatch import Dispatcher, Routed
from branchwise_serve.ingress.models import describe_as_openai, describe_unknown, list_models
from branchwise_serve.ingress.openai_envelope import DecisionRequest, error_response
from branchwise_serve.ingress.pace import Pace
from branchwise_serve.ingress.pool import Pool
from branchwise_serve.ingress.refusal import Refusal, make_refusal
from branchwise_serve.ingress.status import describe_endpoint
from branchwise_serve.ingress.view import View
from branchwise_serve.messages import QUEUE_FULL, Refused, list_warnings
from branchwise_serve.observability.metrics import Monitor, labelled
from branchwise_serve.observability.traces import start_traces
from branchwise_serve.settings import ServeSettings

DECIDE = "/v1/systemone"
DECIDE_BATCH = "/v1/systemone/batch"
DECIDE_AS_OPENAI = "/v1/decisions"
DECIDING = (DECIDE, DECIDE_BATCH, DECIDE_AS_OPENAI)
OUTCOMES = "/v1/outcomes"
MODELS = "/v1/models"
MODEL_AS_OPENAI = "/v1/models/{model}"
# Probes, metrics and the console's pages would only crowd the traces.
TRACED = (*DECIDING, OUTCOMES, MODELS, MODEL_AS_OPENAI)
BEHIND = Refused("ingress_behind", "The ingress is behind. Try again shortly.")
# A proxy may refuse a reply whose headers pass 4 KiB.
MAX_REVIEW_HEADER_BYTES = 2048
NO_REPLICA = "none"
# After so many of a batch's decisions, other requests get a turn.
LOGGED_A_TURN = 32
# Against a key's rate, an explained state counts as about as many requests as it makes.
TURNS_TO_EXPLAIN = 20


class Routes:
    def __init__(
        self, view: View, pools: Mapping[str, Pool], settings: ServeSettings, monitor: Monitor
    ) -> None:
        self._view = view
        # Those that callers ask. Requests are answered without a larger model's.
        self._front_pools = [pools[name] for name in {route.pool for route in view.table.routes}]
        # A student answers nothing without its teacher.
        self._needed_pools = list(pools.values()) if settings.learn else self._front_pools
        self._settings = settings
        self._monitor = monitor
        self._reader = Reader()
        self.dispatcher = Dispatcher(pools, view, monitor)
        self.traces = self.dispatcher.remotes.traces = start_traces()
        self.pace = Pace()
        self.decision_logger = DecisionLogger(settings.decisions, monitor) if settings.decisions else None
        self._outcome_writer = OutcomeWriter(settings.decisions) if settings.decisions else None
        self._routes: dict[str, tuple[str, Callable[[Call], Awaitable[Response]]]] = {
            DECIDE: ("POST", self._decide),
            DECIDE_BATCH: ("POST", self._decide_batch),
            DECIDE_AS_OPENAI: ("POST", self._decide_as_openai),
            OUTCOMES: ("POST", self._outcomes),
            MODELS: ("GET", self._models),
            MODEL_AS_OPENAI: ("GET", self._model_as_openai),
            "/status": ("GET", self._status),
            "/health": ("GET", self._health),
            "/ready": ("GET", self._ready),
            "/metrics": ("GET", self._metrics),
            "/openapi.json": ("GET", self._openapi),
        }
        self._no_such_route = f"There is no such route. Use {', '.join(self._routes)}."
        if not settings.no_console:
            self._routes |= {path: ("GET", page.respond) for path, page in console.pages().items()}

    async def respond(self, http: Request) -> Response:
        call = Call(http)
        path = http.scope["path"].removeprefix(http.scope.get("root_path", "")) or "/"
        logged = call.logged
        if path not in self._routes and path.startswith(f"{MODELS}/"):
            path = MODEL_AS_OPENAI
        method, handler = self._routes.get(path, (None, None))
        traces = self.traces
        span = traces.start_request(http.scope, path, call.arrived) if traces and path in TRACED else None
        try:
            if handler is None:
                raise Refusal(404, "not_found", self._no_such_route)
            if http.method != method and (http.method, method) != ("HEAD", "GET"):
                raise Refusal(405, "method_not_allowed", f"Use {method} for {path}.")
            response = await handler(call)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else _unexpected(error)
            # It would hold this frame, which holds it. Under overload, collecting those stalls the loop.
            error.__traceback__ = None
            is_openai = path in (DECIDE_AS_OPENAI, MODEL_AS_OPENAI)
            response = error_response(refusal) if is_openai else refusal.response()
            logged["status"] = response.status_code
            if refusal.status == 405:
                response.headers["allow"] = str(method)
            logged |= {"reason": refusal.reason, "cause": refusal.cause}
        else:
            logged["status"] = response.status_code
        finally:  # 499 stays for a caller who has gone
            self._reader.release(call)
            if path in DECIDING or path == OUTCOMES or logged["status"] in (401, 500):
                self._record(path, logged, time.monotonic() - call.arrived)
            if traces and span:
                traces.end_request(span, logged)
        request_id = logged["request_id"].encode()
        response.raw_headers += [
            (b"x-typesafe-request-id", request_id),
            (b"x-branchwise-ingress", self._view.id.encode()),
        ]
        if ARRIVED in http.scope:  # Serve's proxy adds its own
            response.raw_headers.append((b"x-request-id", call.headers.get(b"x-request-id") or request_id))
        return response

    def _record(self, path: str, logged: dict[str, Any], seconds: float) -> None:
        monitor = self._monitor
        model = logged["model"]
        monitor.log_request(
            {"path": path, "ms": round(1000 * seconds, 1), "ingress": self._view.id, **logged}
        )
        if path in DECIDING:
            labelled(monitor.requests, model, logged["status"]).inc()
            if logged["status"] == 200:
                labelled(monitor.latency, model, "batch" if path == DECIDE_BATCH else "total").observe(
                    seconds
                )
            else:
                labelled(monitor.refusals, model, logged.get("reason", "cancelled")).inc()

    def _authenticate(self, call: Call) -> str | None:
        if not self._settings.has_keys:
            return None
        if self._view.has_stale_keys:
            raise Refusal(503, "unavailable", "Keys cannot be checked while the cluster's head is down.")
        digest = self._view.keys.identify(call.headers.get(b"authorization", b"").decode("latin-1"))
        if digest is None:
            raise Refusal(401, "authentication_error", "Send a valid key, as Authorization: Bearer KEY.")
        call.logged["key"] = digest[:8]
        return digest

    def _admit(self, call: Call) -> None:
        digest = call.digest = self._authenticate(call)
        wait = self._view.keys.take_turn(digest) if digest else 0
        if wait:
            raise _over_the_rate(wait)

    def _refuse_if_full(self, call: Call) -> Refused | None:
        """Returns why to refuse a request unread, whatever it asks."""
        if self.pace.is_too_late(call.arrived):
            return BEHIND
        if self._view.words.loaded:  # it may need no replica
            return None
        size = call.content_length
        return QUEUE_FULL if all(pool.refuses(size) for pool in self._front_pools) else None

    def _admit_decision(self, call: Call) -> float:
        """Returns the seconds that the request has waited. The time to send its body is not waiting."""
        self._admit(call)
        if refused := self._refuse_if_full(call):
            routes = self._view.table.routes
            call.logged["model"] = routes[0].model.name if len(routes) == 1 else ""
            raise make_refusal(refused)
        return float(time.monotonic() - call.arrived)

    async def _decide(self, call: Call) -> Response:
        waited = self._admit_decision(call)
        request, size = await self._reader.read(call, WireRequest)
        (response,), headers = await self._answer(call, request, [request.state], size, waited)
        return JsonReply(to_json(response), headers)

    async def _decide_as_openai(self, call: Call) -> Response:
        waited = self._admit_decision(call)
        envelope, size = await self._reader.read(call, DecisionRequest)
        request = envelope.request
        (response,), headers = await self._answer(call, request, [request.state], size, waited)
        return JsonReply(envelope.reply(response).encode(), headers)

    async def _decide_batch(self, call: Call) -> Response:
        waited = self._admit_decision(call)
        batch, size = await self._reader.read(call, BatchRequest)
        call.logged["states"] = len(batch.states)
        results, headers = await self._answer(call, batch, batch.states, size, waited)
        usage = {"input_tokens": call.logged["input_tokens"], "output_tokens": 0}
        return JsonReply(to_json({"results": results, "total_usage": usage}), headers)

    def _route(self, call: Call, request: QuestionsDocument, states: list[Any], size: int) -> Routed:
        name = SDK_DEFAULT_MODEL if request.model is None else request.model
        learn = self._settings.learn
        number = self._view.names.get(name, 0 if learn and learn.takes_any_name else None)
        if number is None:
            raise Refusal(400, "api_usage_error", describe_unknown(self._view, name))
        table = self._view.table
        route = table.routes[number]
        call.logged["model"] = route.model.name
        if request.x_ask:
            try:
                questions = route.known_as.questions.prepare_request(request)
            except InputError as error:
                raise Refusal(400, "api_usage_error", str(error)) from None
            request.questions = questions.by_id
            size += questions.num_bytes
        if len(states) > 1:
            check_batch(len(states), request.questions)
        turns = len(states)
        if request.x_explain:
            try:
                require_explainable(states, len(request.questions))
            except InputError as error:
                raise Refusal(400, "api_usage_error", str(error)) from None
            turns *= TURNS_TO_EXPLAIN
        if turns > 1 and call.digest and (wait := self._view.keys.take_more(call.digest, turns - 1)):
            raise _over_the_rate(wait)
        return Routed(request, states, size, time.monotonic(), table, route)

    async def _answer(
        self, call: Call, request: QuestionsDocument, states: list[Any], size: int, waited: float
    ) -> tuple[list[Wire], Headers]:
        """Returns a System One response for each state, and the headers."""
        routed = self._route(call, request, states, size)
        routed.arrived -= waited
        model, answered = await self.dispatcher.answer(routed)
        responses, work, logged = answered.responses, answered.work, call.logged
        logged["model"] = model.name
        logged["replica"] = work.replica if work else NO_REPLICA
        logged["questions"] = len(request.questions)
        logged["input_tokens"] = sum([response["usage"]["input_tokens"] for response in responses])
        warnings = [kind for document in responses + answered.answers for kind in list_warnings(document)]
        logged["warnings"] = warnings and list(dict.fromkeys(warnings))
        phases, searches = answered.seconds, None
        if request.x_explain:
            started = time.monotonic()
            searches = await self.dispatcher.explain(routed, model, responses)
            phases = {**phases, "explain": time.monotonic() - started}
        timings = []
        for phase, seconds in phases.items():
            logged[f"{phase}_ms"] = round(1000 * seconds, 1)
            timings.append(f"{phase};dur={1000 * seconds:.1f}")
        headers = [
            (b"x-branchwise-pack-requests", b"%d" % (work.pack_requests if work else 0)),
            (b"x-branchwise-replica", logged["replica"].encode()),
            (b"server-timing", ", ".join(timings).encode()),
        ]
        if self.decision_logger:
            responses, is_logged = await self._log_decisions(call, routed, model, responses)
            headers.append((b"x-branchwise-logged", b"true" if is_logged else b"false"))
        if searches:  # only now, since spans quote what the log may have to redact
            responses = list(map(SpanSearch.add_to, searches, responses))
        if for_review := list_for_review(*responses):
            headers.append((b"x-branchwise-review", for_review.encode()))
        return responses, headers

    async def _log_decisions(
        self, call: Call, routed: Routed, model: ResolvedModel, responses: list[Wire]
    ) -> tuple[list[Wire], bool]:
        """Returns the responses to send, and whether all are logged. A batch has an id for each state."""
        assert self.decision_logger
        may_log = call.headers.get(b"x-branchwise-log", b"").lower() not in (b"false", b"0", b"no", b"off")
        larger = routed.route.larger.get(model.uri)
        is_batch = isinstance(routed.request, BatchRequest)
        sizes = [len(as_text(state)) for state in routed.states] if is_batch else [routed.size]
        shared_bytes = routed.size - sum(sizes)
        noted = []
        are_logged = True
        for state, size, response in zip(routed.states, sizes, responses, strict=True):
            request_id = new_request_id() if is_batch else call.logged["request_id"]
            query = Query(state, routed.request.questions)
            models = [model, larger] if larger and _was_referred(response) else [model]
            response, is_logged = await self.decision_logger.note(
                request_id, models, query, size + shared_bytes, response, may_log
            )
            noted.append(
                response | {"x_request_id": request_id, "x_logged": is_logged} if is_batch else response
            )
            are_logged &= is_logged
            if len(noted) % LOGGED_A_TURN == 0:
                await asyncio.sleep(0)
        return noted, are_logged

    async def _outcomes(self, call: Call) -> Response:
        self._admit(call)
        if not self._outcome_writer:
            raise Refusal(404, "not_found", "This endpoint keeps no decision log. Start it with --decisions.")
        if self._settings.is_open_to_anyone:
            message = "Models learn from outcomes, so beyond loopback they need keys. Start it with --keys."
            raise Refusal(401, "authentication_error", message)
        given, _ = await self._reader.read(call, Outcomes)
        await self._outcome_writer.store(given.outcomes)
        count = len(given.outcomes)
        call.logged["outcomes"] = count
        self._monitor.outcomes.inc(count)
        return JSONResponse({"stored": count})

    async def _models(self, call: Call) -> Response:
        self._authenticate(call)
        return JSONResponse(list_models(self._view))

    async def _model_as_openai(self, call: Call) -> Response:
        self._authenticate(call)
        name = call.http.scope["path"].partition(f"{MODELS}/")[2]
        return JSONResponse(describe_as_openai(self._view, name))

    async def _status(self, call: Call) -> Response:
        self._authenticate(call)
        return JSONResponse(await describe_endpoint(self._view))

    async def _health(self, call: Call) -> Response:
        return JSONResponse({"healthy": True})

    async def _ready(self, call: Call) -> Response:
        """Says whether every pool can answer. It asks no replica, so it never wakes a pool from zero."""
        if not self._view.is_ready:
            raise Refusal(503, "unavailable", "The ingress is stopping.")
        if self._settings.min_replicas and not all(pool.replicas for pool in self._needed_pools):
            raise Refusal(503, "unavailable", "No replica can answer yet.")
        return JSONResponse({"ready": True})

    async def _metrics(self, call: Call) -> Response:
        return Response(generate_latest(await self._view.overview()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _openapi(self, call: Call) -> Response:
        return JSONResponse(openapi.document(list(self._view.names), self._settings.has_keys))


def list_for_review(*responses: Wire) -> str:
    """Returns the ids whose action is review, percent-encoded, or `*` if they would not fit a header."""
    names = [
        name
        for response in responses
        for name, answer in response["answers"].items()
        if answer.get("x_action") == REVIEW
    ]
    ids = ",".join(quote(name, safe="") for name in dict.fromkeys(names)) if names else ""
    return ids if len(ids) <= MAX_REVIEW_HEADER_BYTES else "*"


def _was_referred(response: Wire) -> bool:
    answers = response["answers"].values()
    return any("x_escalated" in one or "escalation_failed" in list_warnings(one) for one in answers)


def _over_the_rate(wait: float) -> Refusal:
    return Refusal(429, "rate_limit_error", "This key is over its rate limit.", retry_seconds=wait)


def _unexpected(error: Exception) -> Refusal:
    return Refusal(500, "internal_error", "The endpoint failed. See its log.", cause=repr(error)[:500])
