"""Getting a valid request answered: by its version or the canary, and by another replica if one fails."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from branchwise.contract.requests import Request
from branchwise.lifecycle.resolve import ResolvedModel
from branchwise_serve.control.canary import Comparison, Side
from branchwise_serve.control.controller import Controller
from branchwise_serve.control.routes import Route
from branchwise_serve.ingress.affinity import affinity
from branchwise_serve.ingress.body import Refusal
from branchwise_serve.messages import (
    BYTES_A_TOKEN,
    QUEUE_FULL,
    Answered,
    BrokenReplica,
    Refused,
    ReplicaRequest,
)
from branchwise_serve.observability.metrics import Monitor

ATTEMPTS = 2
LONGEST_SECONDS = 900
MOST_MIRRORS = 64
REMEMBERED_BROKEN = 16
# A queue that was full stays so until a pass ends. Its replica is asked again after this long all the same.
FULL_SECONDS = 0.5


class Dispatcher:
    """Sends each request to a replica, and during a trial mirrors it to the other version."""

    def __init__(
        self, pools: Mapping[str, Any], controller: Controller, monitor: Monitor, pack_tokens: int
    ) -> None:
        self._pools = pools
        self._controller = controller
        self._monitor = monitor
        self._mirrors: set[asyncio.Task[None]] = set()
        self._large_bytes = BYTES_A_TOKEN * pack_tokens
        self._full_until: dict[str, float] = {}
        self._broken: deque[str] = deque(maxlen=REMEMBERED_BROKEN)

    async def answer(self, route: Route, request: Request, size: int) -> tuple[ResolvedModel, Answered]:
        trial = route.trial
        tried = route.tried
        with self._controller.using(route):
            # A caller who names a version gets that version.
            if not (trial and tried and request.model != route.model.name and random.random() < trial.share):
                return route.model, await self._ask(route, route.model, request, size)
            comparison = self._controller.comparisons[route.label]
            sides = [(route.model, comparison.holder), (tried, comparison.candidate)]
            (first, side), other = sides if trial.is_shadow else sides[::-1]
            try:
                answered = await self._ask(route, first, request, size, side)
            except Refusal as refusal:
                if trial.is_shadow or refusal.status == 529:
                    raise
                return route.model, await self._ask(route, route.model, request, size)
            if len(self._mirrors) < MOST_MIRRORS:
                mirror = asyncio.create_task(self._mirror(route, *other, request, size, answered, comparison))
                self._mirrors.add(mirror)
                mirror.add_done_callback(self._mirrors.discard)
            return first, answered

    async def _mirror(
        self,
        route: Route,
        model: ResolvedModel,
        side: Side,
        request: Request,
        size: int,
        first: Answered,
        both: Comparison,
    ) -> None:
        assert route.tried
        try:
            with self._controller.using(route):
                second = await self._ask(route, model, request, size, side, is_mirror=True)
        except Refusal:
            return
        differing = both.compare(first, second)
        self._monitor.compared.labels(route.tried.name, "false").inc(differing)
        self._monitor.compared.labels(route.tried.name, "true").inc(len(first.winners) - differing)

    async def _ask(
        self,
        route: Route,
        model: ResolvedModel,
        request: Request,
        size: int,
        side: Side | None = None,
        is_mirror: bool = False,
    ) -> Answered:
        side = side or Side()
        started = time.monotonic()
        side.requests += 1
        try:
            job = ReplicaRequest(model.uri, request, size, affinity(model, request), is_mirror)
            answered = await self._call(route.pool, model, job)
        except Refusal as refusal:
            if refusal.status == 529:
                side.refused += 1
            if refusal.status in (500, 503):
                side.errors += 1
                if model is route.tried:  # no caller sees it, so nothing else would tell
                    self._monitor.canary_failed(model.name, refusal.reason, refusal.cause)
            raise
        side.seconds.append(time.monotonic() - started)
        self._monitor.answered(model.name, route.pool, answered, is_mirror)
        return answered

    async def _offer(self, pool: str, job: ReplicaRequest) -> Answered | Refused | BrokenReplica:
        """Asks a replica. Under overload it refuses by itself, which is quicker and spares the replica."""
        is_ordinary = job.size <= self._large_bytes and not job.is_mirror  # the others have other limits
        if is_ordinary and time.monotonic() < self._full_until.get(pool, 0):
            return QUEUE_FULL
        async with asyncio.timeout(LONGEST_SECONDS):
            reply: Answered | Refused | BrokenReplica = await self._pools[pool].decide.remote(job)
        if isinstance(reply, Answered):
            self._full_until.pop(pool, None)
        elif reply == QUEUE_FULL and not job.is_mirror:
            self._full_until[pool] = time.monotonic() + FULL_SECONDS
        return reply

    async def _call(self, pool: str, model: ResolvedModel, job: ReplicaRequest) -> Answered:
        for _ in range(ATTEMPTS):
            try:
                reply = await self._offer(pool, replace(job, avoid=frozenset(self._broken)))
            except RayActorError:
                self._monitor.retries.labels(model.name).inc()
                continue
            except BackPressureError:
                reply = QUEUE_FULL
            except (TimeoutError, DeploymentUnavailableError):
                break
            except Exception as error:
                cause = getattr(error, "cause", None) or error
                message = "The model failed to answer. See the server's log."
                raise Refusal(500, "internal_error", message, cause=repr(cause)[:500]) from None
            if isinstance(reply, Answered):
                return reply
            if isinstance(reply, BrokenReplica):
                if reply.replica not in self._broken:
                    self._broken.append(reply.replica)
                self._monitor.retries.labels(model.name).inc()
                continue
            if reply.reason == "max_tokens_exceeded":
                raise Refusal(400, reply.reason, reply.message)
            raise Refusal(529, "overloaded", reply.message, reason=reply.reason)
        raise Refusal(503, "unavailable", "No replica could answer. Try again shortly.")
