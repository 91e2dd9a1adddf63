"""The HTTP routes. They check the key, validate and hand over; the ingress itself loads no model."""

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
from branchwise.contract.requests import WireRequest
from branchwise.errors import InputError, suggest
from branchwise.formats.decision_log import Outcomes, new_request_id
from branchwise_serve import console
from branchwise_serve.ingress import openapi
from branchwise_serve.ingress.body import Reader, Refusal
from branchwise_serve.ingress.decision_log import DecisionLogger, OutcomeWriter
from branchwise_serve.ingress.dispatch import Dispatcher, Routed, make_refusal
from branchwise_serve.ingress.listener import ARRIVED
from branchwise_serve.ingress.openai_envelope import DecisionRequest, error_response
from branchwise_serve.ingress.pace import Pace
from branchwise_serve.ingress.pool import Pool
from branchwise_serve.ingress.view import View
from branchwise_serve.messages import QUEUE_FULL, Refused
from branchwise_serve.observability.canary import Comparison
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import ServeSettings

DECIDE = "/v1/systemone"
DECIDE_AS_OPENAI = "/v1/decisions"
OUTCOMES = "/v1/outcomes"
BEHIND = Refused("ingress_behind", "The ingress is behind. Try again shortly.")
# A proxy may refuse a reply whose headers pass 4 KiB.
MAX_REVIEW_HEADER_BYTES = 2048


class Routes:
    def __init__(
        self, view: View, pools: Mapping[str, Pool], settings: ServeSettings, monitor: Monitor
    ) -> None:
        self._view = view
        # Those that callers ask. Requests are answered without a larger model's.
        self._front_pools = [pools[name] for name in {route.pool for route in view.table.routes}]
        self._settings = settings
        self._monitor = monitor
        self._reader = Reader()
        self._dispatcher = Dispatcher(pools, view, monitor)
        self.pace = Pace()
        self.decision_logger = DecisionLogger(settings.decisions, monitor) if settings.decisions else None
        self._outcome_writer = OutcomeWriter(settings.decisions) if settings.decisions else None
        self._routes: dict[str, tuple[str, Callable[[Request], Awaitable[Response]]]] = {
            DECIDE: ("POST", self._decide),
            DECIDE_AS_OPENAI: ("POST", self._decide_as_openai),
            OUTCOMES: ("POST", self._outcomes),
            "/v1/models": ("GET", self._models),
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
        arrived = http.scope.setdefault(ARRIVED, time.monotonic())
        path = http.scope["path"].removeprefix(http.scope.get("root_path", "")) or "/"
        logged = {"request_id": new_request_id(), "model": "", "status": 499}
        http.state.logged = logged
        method, handler = self._routes.get(path, (None, None))
        try:
            if handler is None:
                raise Refusal(404, "not_found", self._no_such_route)
            if http.method != method and (http.method, method) != ("HEAD", "GET"):
                raise Refusal(405, "method_not_allowed", f"Use {method} for {path}.")
            response = await handler(http)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else _unexpected(error)
            # It would hold this frame, which holds it. Under overload, collecting those stalls the loop.
            error.__traceback__ = None
            response = error_response(refusal) if path == DECIDE_AS_OPENAI else refusal.response()
            logged["status"] = response.status_code
            if refusal.status == 405:
                response.headers["allow"] = str(method)
            logged |= {"reason": refusal.reason, "cause": refusal.cause}
        else:
            logged["status"] = response.status_code
        finally:  # 499 stays for a caller who has gone
            if path in (DECIDE, DECIDE_AS_OPENAI, OUTCOMES) or logged["status"] in (401, 500):
                self._record(path, logged, time.monotonic() - arrived)
        response.headers.append("x-typesafe-request-id", str(logged["request_id"]))
        response.headers.append("x-branchwise-ingress", self._view.id)
        return response

    def _record(self, path: str, logged: dict[str, Any], seconds: float) -> None:
        monitor = self._monitor
        model = logged["model"]
        monitor.log("request", path=path, ms=round(1000 * seconds, 1), ingress=self._view.id, **logged)
        if path in (DECIDE, DECIDE_AS_OPENAI):
            monitor.requests.labels(model, logged["status"]).inc()
            if logged["status"] == 200:
                monitor.latency.labels(model, "total").observe(seconds)
            else:
                monitor.refusals.labels(model, logged.get("reason", "cancelled")).inc()

    def _authenticate(self, http: Request) -> str | None:
        if not self._settings.has_keys:
            return None
        if self._view.has_stale_keys:
            raise Refusal(503, "unavailable", "Keys cannot be checked while the cluster's head is down.")
        digest = self._view.keys.identify(http.headers.get("authorization", ""))
        if digest is None:
            raise Refusal(401, "authentication_error", "Send a valid key, as Authorization: Bearer KEY.")
        http.state.logged["key"] = digest[:8]
        return digest

    def _admit(self, http: Request) -> None:
        digest = self._authenticate(http)
        wait = self._view.keys.take_turn(digest) if digest else 0
        if wait:
            raise Refusal(429, "rate_limit_error", "This key is over its rate limit.", retry_seconds=wait)

    def _refuse_if_full(self, http: Request) -> Refused | None:
        """Returns why to refuse a request unread, whatever it asks."""
        size = int(http.headers.get("content-length", 0))
        if self.pace.is_too_late(http.scope[ARRIVED]):
            return BEHIND
        return QUEUE_FULL if all(pool.refuses(size) for pool in self._front_pools) else None

    def _admit_decision(self, http: Request) -> float:
        """Returns the seconds that the request has waited. The time to send its body is not waiting."""
        self._admit(http)
        if refused := self._refuse_if_full(http):
            routes = self._view.table.routes
            http.state.logged["model"] = routes[0].model.name if len(routes) == 1 else ""
            raise make_refusal(refused)
        return float(time.monotonic() - http.scope[ARRIVED])

    async def _decide(self, http: Request) -> Response:
        waited = self._admit_decision(http)
        async with self._reader.request(http, WireRequest) as (request, size):
            response, headers = await self._answer(http, request, size, waited)
        return Response(to_json(response), media_type="application/json", headers=headers)

    async def _decide_as_openai(self, http: Request) -> Response:
        waited = self._admit_decision(http)
        async with self._reader.request(http, DecisionRequest) as (envelope, size):
            response, headers = await self._answer(http, envelope.request, size, waited)
        return Response(envelope.reply(response), media_type="application/json", headers=headers)

    async def _answer(
        self, http: Request, request: WireRequest, size: int, waited: float
    ) -> tuple[Wire, dict[str, str]]:
        """Returns a System One response, and its headers."""
        number = self._view.names.get(request.model)
        if number is None:
            name = request.model[:100]
            raise Refusal(
                400, "api_usage_error", f"Unknown model {name!r}. {suggest(name, self._view.names)}"
            )
        table = self._view.table
        route = table.routes[number]
        http.state.logged["model"] = route.model.name
        if x_ask := request.x_ask:
            try:
                questions = route.model.questions.prepare_request(request)
            except InputError as error:
                raise Refusal(400, "api_usage_error", str(error)) from None
            request.x_ask, request.questions = None, questions.by_id
            size += questions.num_bytes
        routed = Routed(request, size, time.monotonic() - waited, table, route, x_ask)
        model, answered = await self._dispatcher.answer(routed)
        phases = {phase: round(1000 * seconds, 1) for phase, seconds in answered.seconds.items()}
        http.state.logged |= {
            "model": model.name,
            "replica": answered.replica,
            "questions": len(request.questions),
            "input_tokens": answered.response["usage"]["input_tokens"],
            "warnings": answered.warnings + list(dict.fromkeys(answered.question_warnings)),
            **{f"{phase}_ms": ms for phase, ms in phases.items()},
        }
        headers = {
            "x-branchwise-pack-requests": str(answered.pack_requests),
            "x-branchwise-replica": answered.replica,
            "server-timing": ", ".join(f"{phase};dur={ms}" for phase, ms in phases.items()),
        }
        response = answered.response
        if self.decision_logger:
            models = [model, *route.later_tiers[model.uri]] if answered.decisions else [model]
            may_log = http.headers.get("x-branchwise-log", "").lower() not in ("false", "0", "no", "off")
            response, is_logged = await self.decision_logger.note(
                http.state.logged["request_id"], models, request, size, response, may_log
            )
            headers["x-branchwise-logged"] = str(is_logged).lower()
        if for_review := list_for_review(response):
            headers["x-branchwise-review"] = for_review
        return response, headers

    async def _outcomes(self, http: Request) -> Response:
        self._admit(http)
        if not self._outcome_writer:
            raise Refusal(404, "not_found", "This endpoint keeps no decision log. Start it with --decisions.")
        if self._settings.is_open_to_anyone:
            message = "Models learn from outcomes, so beyond loopback they need keys. Start it with --keys."
            raise Refusal(401, "authentication_error", message)
        async with self._reader.request(http, Outcomes) as (given, _):
            await self._outcome_writer.store(given.outcomes)
        count = len(given.outcomes)
        http.state.logged["outcomes"] = count
        self._monitor.outcomes.inc(count)
        return JSONResponse({"stored": count})

    async def _models(self, http: Request) -> Response:
        self._authenticate(http)
        cards = []
        for name, number in self._view.names.items():
            model = self._view.table.routes[number].model
            backbone = model.manifest.spec.backbone.name.rsplit("/")[-1]
            cards.append(
                {
                    "name": name,
                    "description": f"{model.name}, a decision model on {backbone}",
                    "release_date": f"{model.manifest.created:%Y-%m-%d}",
                    "x_questions": model.questions.listing(),
                }
            )
        return JSONResponse({"models": cards})

    async def status(self) -> dict[str, Any]:
        overview = await self._view.overview()
        models: list[dict[str, Any]] = []
        for route in self._view.table.routes:
            canary = None
            if route.trial and route.tried:
                canary = {
                    "model": route.tried.name,
                    **route.trial.model_dump(mode="json", exclude={"format_version", "version"}),
                    **overview.figures.comparisons.get(route.trial_key, Comparison()).summary(),
                }
            replicas = overview.replicas[route.pool]
            card = {"name": route.label, "model": route.model.name, "replicas": replicas, "canary": canary}
            models.append(card)
            if tiers := route.later_tiers.get(route.model.uri):
                replicas = overview.replicas[route.escalation_pool]
                card["escalates_to"] = {"model": tiers[-1].name, "replicas": replicas}
        alerts = [
            {"route": route, "reason": reason, "message": message}
            for (route, reason), message in overview.figures.alerts.items()
            if message is not None
        ]
        return {
            "models": models,
            "alerts": alerts,
            "ingresses": overview.ingresses,
            "lost_processes": list(overview.past.losses),
        }

    async def _status(self, http: Request) -> Response:
        self._authenticate(http)
        return JSONResponse(await self.status())

    async def _health(self, http: Request) -> Response:
        return JSONResponse({"healthy": True})

    async def _ready(self, http: Request) -> Response:
        """Says whether every pool can answer. It asks no replica, so it never wakes a pool from zero."""
        if not self._view.is_ready:
            raise Refusal(503, "unavailable", "The ingress is stopping.")
        if self._settings.min_replicas and not all(pool.replicas for pool in self._front_pools):
            raise Refusal(503, "unavailable", "No replica can answer yet.")
        return JSONResponse({"ready": True})

    async def _metrics(self, http: Request) -> Response:
        return Response(generate_latest(await self._view.overview()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _openapi(self, http: Request) -> Response:
        return JSONResponse(openapi.document(list(self._view.names), self._settings.has_keys))


def list_for_review(response: Wire) -> str:
    """Returns the ids whose action is review, percent-encoded, or `*` if they would not fit a header."""
    answers = response["answers"]
    ids = ",".join(quote(name, safe="") for name, one in answers.items() if one.get("x_action") == REVIEW)
    return ids if len(ids) <= MAX_REVIEW_HEADER_BYTES else "*"


def _unexpected(error: Exception) -> Refusal:
    return Refusal(500, "internal_error", "The endpoint failed. See its log.", cause=repr(error)[:500])
