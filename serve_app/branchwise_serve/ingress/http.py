"""The HTTP routes. They check the key, validate and hand over; the ingress itself loads no model."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from ray import serve
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from branchwise.cluster.ray_compat import listen_on_node_address_only
from branchwise.contract.requests import WireRequest
from branchwise.errors import InputError, suggest
from branchwise.formats.decision_log import Outcomes, new_request_id
from branchwise.lifecycle.resolve import ResolvedModel
from branchwise_serve.control.controller import Controller
from branchwise_serve.ingress import openapi
from branchwise_serve.ingress.auth import Keys
from branchwise_serve.ingress.body import Reader, Refusal
from branchwise_serve.ingress.decision_log import DecisionLogger, OutcomeWriter
from branchwise_serve.ingress.dispatch import Dispatcher
from branchwise_serve.messages import LOST_DECISIONS, SharedState
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import ServeSettings

DECIDE = "/v1/systemone"
OUTCOMES = "/v1/outcomes"
COUNT_REPLICAS_SECONDS = 2


class Ingress:
    """The one deployment that takes every HTTP request."""

    async def __init__(  # type: ignore[misc]
        self, shared_state: SharedState, pools: Mapping[str, Any], settings: ServeSettings
    ) -> None:
        listen_on_node_address_only()
        self._settings = settings
        self._monitor = Monitor(settings.log)
        self._reader = Reader()
        self._shared_state = shared_state
        self._keys = Keys(settings.key_digests, settings.keys_file)
        self._controller = Controller(shared_state, pools, settings, self._monitor)
        self._dispatcher = Dispatcher(pools, self._controller, self._monitor, settings.engine.pack_tokens)
        self._decision_logger: DecisionLogger | None = None
        self._outcome_writer: OutcomeWriter | None = None
        if settings.decisions:
            self._decision_logger = DecisionLogger(settings.decisions, self._monitor)
            self._outcome_writer = OutcomeWriter(settings.decisions)
        self._application = serve.get_replica_context().app_name
        self._replicas = dict.fromkeys(pools, 0)
        self._counting = asyncio.create_task(self._keep_counting())
        for route in self._controller.routes:
            self._monitor.serving.labels(route.label, route.model.name).set(1)
        self._routes: dict[str, tuple[str, Callable[[Request], Awaitable[Response]]]] = {
            DECIDE: ("POST", self._decide),
            OUTCOMES: ("POST", self._outcomes),
            "/v1/models": ("GET", self._models),
            "/status": ("GET", self._status),
            "/health": ("GET", self._health),
            "/ready": ("GET", self._ready),
            "/metrics": ("GET", self._metrics),
            "/openapi.json": ("GET", self._openapi),
        }

    async def __call__(self, http: Request) -> Response:
        started = time.monotonic()
        path = http.scope["path"].removeprefix(http.scope.get("root_path", ""))
        logged = {"request_id": new_request_id(), "model": "", "status": 499}
        http.state.logged = logged
        method, handler = self._routes.get(path, (None, None))
        try:
            if handler is None:
                raise Refusal(404, "not_found", f"There is no such route. Use {', '.join(self._routes)}.")
            if http.method != method and (http.method, method) != ("HEAD", "GET"):
                raise Refusal(405, "method_not_allowed", f"Use {method} for {path}.")
            response = await handler(http)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else _unexpected(error)
            response = refusal.response()
            logged["status"] = refusal.status
            if refusal.status == 405:
                response.headers["allow"] = str(method)
            logged |= {"reason": refusal.reason, "cause": refusal.cause}
        else:
            logged["status"] = response.status_code
        finally:  # 499 stays for a caller who has gone
            if path in (DECIDE, OUTCOMES) or logged["status"] in (401, 500):
                self._record(path, logged, time.monotonic() - started)
        response.headers["x-typesafe-request-id"] = str(logged["request_id"])
        return response

    def _record(self, path: str, logged: dict[str, Any], seconds: float) -> None:
        monitor = self._monitor
        model = logged["model"]
        monitor.log("request", path=path, ms=round(1000 * seconds, 1), **logged)
        if path == DECIDE:
            monitor.requests.labels(model, logged["status"]).inc()
            if logged["status"] == 200:
                monitor.latency.labels(model, "total").observe(seconds)
            else:
                monitor.refusals.labels(model, logged.get("reason", "cancelled")).inc()

    def _authenticate(self, http: Request) -> str | None:
        if not self._settings.has_keys:
            return None
        digest = self._keys.identify(http.headers.get("authorization", ""))
        if digest is None:
            raise Refusal(401, "authentication_error", "Send a valid key, as Authorization: Bearer KEY.")
        http.state.logged["key"] = digest[:8]
        return digest

    def _admit(self, http: Request) -> None:
        digest = self._authenticate(http)
        wait = self._keys.wait_before(digest) if digest else 0
        if wait:
            raise Refusal(429, "rate_limit_error", "This key is over its rate limit.", retry_seconds=wait)

    async def _decide(self, http: Request) -> Response:
        self._admit(http)
        async with self._reader.request(http, WireRequest) as (request, size):
            number = self._controller.names.get(request.model)
            if number is None:
                name = request.model[:100]
                raise Refusal(
                    400, "api_usage_error", f"Unknown model {name!r}. {suggest(name, self._controller.names)}"
                )
            route = self._controller.routes[number]
            http.state.logged["model"] = route.model.name
            if request.x_ask:
                request = _spelled_out(route.model, request)
                size = len(request.model_dump_json())
            model, answered = await self._dispatcher.answer(route, request, size)
        phases = {phase: round(1000 * seconds, 1) for phase, seconds in answered.seconds.items()}
        http.state.logged |= {
            "model": model.name,
            "replica": answered.replica,
            "questions": len(request.questions),
            "input_tokens": answered.input_tokens,
            "warnings": answered.warnings + list(dict.fromkeys(answered.question_warnings)),
            **{f"{phase}_ms": ms for phase, ms in phases.items()},
        }
        headers = {
            "x-branchwise-pack-requests": str(answered.pack_requests),
            "x-branchwise-replica": answered.replica,
            "server-timing": ", ".join(f"{phase};dur={ms}" for phase, ms in phases.items()),
        }
        body = answered.body
        if self._decision_logger:
            body, is_logged = self._decision_logger.note(
                http.state.logged["request_id"], model, request, body
            )
            headers["x-branchwise-logged"] = str(is_logged).lower()
        return Response(body, media_type="application/json", headers=headers)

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
        for name, number in self._controller.names.items():
            model = self._controller.routes[number].model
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

    async def shared_state(self) -> SharedState:
        return self._shared_state

    async def status(self) -> dict[str, Any]:
        models = []
        for route in self._controller.routes:
            canary = None
            if route.trial and route.tried:
                canary = {
                    "model": route.tried.name,
                    **route.trial.model_dump(mode="json", exclude={"format_version", "version"}),
                }
                canary |= self._controller.comparisons[route.label].summary()
            models.append(
                {
                    "name": route.label,
                    "model": route.model.name,
                    "replicas": self._replicas[route.pool],
                    "canary": canary,
                }
            )
        alerts = [
            {"route": route, "reason": reason, "message": text}
            for (route, reason), text in self._monitor.alerts.items()
        ]
        return {"models": models, "alerts": alerts}

    async def _status(self, http: Request) -> Response:
        self._authenticate(http)
        return JSONResponse(await self.status())

    async def _health(self, http: Request) -> Response:
        return JSONResponse({"healthy": True})

    async def _ready(self, http: Request) -> Response:
        """Says whether every pool can answer. It asks no replica, so it never wakes a pool from zero."""
        if self._settings.min_replicas and not all(self._replicas.values()):
            await self._count_replicas()
            if not all(self._replicas.values()):
                raise Refusal(503, "unavailable", "No replica can answer yet.")
        return JSONResponse({"ready": True})

    async def _metrics(self, http: Request) -> Response:
        return Response(self._monitor.exposition(list(self._replicas)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _openapi(self, http: Request) -> Response:
        return JSONResponse(openapi.document(list(self._controller.names), self._settings.has_keys))

    async def _count_replicas(self) -> None:
        with suppress(Exception):  # Serve's controller is restarting, and the last count stands
            status = await asyncio.to_thread(serve.status)
            deployments = status.applications[self._application].deployments
            for pool in self._replicas:
                self._replicas[pool] = deployments[pool].replica_states.get("RUNNING", 0)
                self._monitor.replicas.labels(pool).set(self._replicas[pool])

    async def _keep_counting(self) -> None:
        while True:
            await self._count_replicas()
            if self._settings.keys_file:
                self._keys.refresh()
                self._monitor.alert("", "keys_unreadable", self._keys.fault)
            await asyncio.sleep(COUNT_REPLICAS_SECONDS)

    async def check_health(self) -> None:
        tasks = [self._counting, *self._controller.tasks]
        if self._decision_logger:
            tasks.append(self._decision_logger.task)
        for task in tasks:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        """Closes the decision log. Serve awaits it once the last request has ended."""
        if decision_logger := getattr(self, "_decision_logger", None):
            self._shared_state.post(LOST_DECISIONS, await decision_logger.close())


def _spelled_out(model: ResolvedModel, request: WireRequest) -> WireRequest:
    try:
        return model.questions.spelled_out(request)
    except InputError as error:
        raise Refusal(400, "api_usage_error", str(error)) from None


def _unexpected(error: Exception) -> Refusal:
    return Refusal(500, "internal_error", "The endpoint failed. See its log.", cause=repr(error)[:500])
