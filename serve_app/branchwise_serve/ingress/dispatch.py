"""Getting a valid request answered: by its version or the canary, and by another replica if one fails."""

import asyncio
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise.decision import tiers as escalation
from branchwise.loading.resolve import ResolvedModel
from branchwise_serve.control.routes import Route
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.ingress.body import Refusal
from branchwise_serve.ingress.pool import NoReplica, Pool
from branchwise_serve.ingress.view import View
from branchwise_serve.messages import Answered, BrokenReplica, Failed, Refused, ReplicaRequest, summary_of
from branchwise_serve.observability.canary import Comparison, Side
from branchwise_serve.observability.metrics import Monitor

ATTEMPTS = 2
LONGEST_SECONDS = 900
MAX_MIRRORS = 64


@dataclass(frozen=True)
class Routed:
    """A valid request, with the route that its name had when it arrived."""

    request: Request
    size: int
    arrived: float
    table: RoutingTable
    route: Route


def refusal_of(refused: Refused) -> Refusal:
    if refused.reason in ("max_tokens_exceeded", "invalid_request"):
        return Refusal(400, refused.reason, refused.message)
    return Refusal(529, "overloaded", refused.message, reason=refused.reason)


class Dispatcher:
    """Sends each request to a replica, and during a trial mirrors it to the other version."""

    def __init__(self, pools: Mapping[str, Pool], view: View, monitor: Monitor) -> None:
        self._pools = pools
        self._view = view
        self._monitor = monitor
        self._mirrors: set[asyncio.Task[None]] = set()

    async def answer(self, routed: Routed) -> tuple[ResolvedModel, Answered]:
        route = routed.route
        trial = route.trial
        tried = route.tried
        # A caller who names a version gets that version.
        is_named = routed.request.model == route.model.name
        with self._view.using(routed.table):
            if not (trial and tried) or is_named or random.random() >= trial.share:
                return route.model, await self._ask(routed, route.model)
            comparison = self._monitor.comparisons[route.trial_key]
            sides = [(route.model, comparison.holder), (tried, comparison.candidate)]
            (first, side), other = sides if trial.is_shadow else sides[::-1]
            try:
                answered = await self._ask(routed, first, side)
            except Refusal as refusal:
                if trial.is_shadow or refusal.status == 529:
                    raise
                return route.model, await self._ask(replace(routed, arrived=time.monotonic()), route.model)
            if len(self._mirrors) < MAX_MIRRORS:
                mirror = asyncio.create_task(self._mirror(routed, *other, answered, comparison))
                self._mirrors.add(mirror)
                mirror.add_done_callback(self._mirrors.discard)
            return first, answered

    async def _mirror(
        self, routed: Routed, model: ResolvedModel, side: Side, first: Answered, both: Comparison
    ) -> None:
        tried = routed.route.tried
        assert tried
        try:
            with self._view.using(routed.table):
                second = await self._ask(routed, model, side, is_mirror=True)
        except Refusal:
            return
        differing = both.compare(first, second)
        self._monitor.compared.labels(tried.name, "false").inc(differing)
        self._monitor.compared.labels(tried.name, "true").inc(len(first.winners) - differing)

    async def _ask(
        self, routed: Routed, model: ResolvedModel, side: Side | None = None, is_mirror: bool = False
    ) -> Answered:
        route = routed.route
        side = side or Side()
        started = time.monotonic()
        side.requests += 1
        waited = 0 if is_mirror else started - routed.arrived
        job = ReplicaRequest(model.uri, routed.request, routed.size, waited, is_mirror)
        try:
            answered = await self._call(self._pools[route.pool], model, job)
        except Refusal as refusal:
            if refusal.status == 529:
                side.refused += 1
            if refusal.status in (500, 503):
                side.errors += 1
                if model is route.tried:  # no caller sees it, so nothing else would tell
                    self._monitor.canary_failed(model.name, refusal.reason, refusal.cause)
            raise
        if answered.to_escalate:
            answered = await self._escalated(routed, model, answered, is_mirror)
        side.seconds.append(time.monotonic() - started)
        self._monitor.answered(model.name, route.pool, answered, is_mirror)
        return answered

    async def _escalated(
        self, routed: Routed, model: ResolvedModel, own: Answered, is_mirror: bool
    ) -> Answered:
        """Returns the answer with the larger model's in it. That one's faults never fail the request."""
        route = routed.route
        larger = route.larger[model.uri]
        reasons = own.to_escalate
        response = Response.model_validate_json(own.body)
        request = escalation.handed_up(routed.request, reasons)
        if own.read_state is not None:
            request.state = own.read_state
        started = time.monotonic()
        waited = 0 if is_mirror else started - routed.arrived
        job = ReplicaRequest(larger.uri, request, len(request.model_dump_json()), waited, is_mirror)
        try:
            answered = await self._call(self._pools[route.escalation_pool], larger, job, may_wait=False)
        except Refusal as refusal:
            escalation.fall_back(response, reasons, refusal.message)
            outcome = refusal.reason
            if refusal.cause:
                self._monitor.log("escalation_error", model=larger.name, cause=refusal.cause)
        else:
            theirs = Response.model_validate_json(answered.body)
            escalation.join(model.manifest, model.questions, routed.request, response, reasons, theirs)
            outcome = "answered"
            self._monitor.answered(larger.name, route.escalation_pool, answered, is_mirror)
        for reason in () if is_mirror else reasons.values():
            self._monitor.escalations.labels(model.name, reason, outcome).inc()
        seconds = {**own.seconds, "escalate": time.monotonic() - started}
        return replace(own, **summary_of(response), seconds=seconds)

    async def _call(
        self, pool: Pool, model: ResolvedModel, job: ReplicaRequest, may_wait: bool = True
    ) -> Answered:
        """Without `may_wait`, a pool with no replica is woken for later requests, and this one is refused."""
        for _ in range(ATTEMPTS):
            if not (may_wait or pool.replicas):
                pool.start_waking()
                break
            try:
                async with asyncio.timeout(LONGEST_SECONDS):
                    reply = await pool.ask(model, job)
            except (TimeoutError, NoReplica):
                break
            match reply:
                case Answered():
                    return reply
                case BrokenReplica():
                    self._monitor.retries.labels(model.name).inc()
                case Failed(cause):
                    message = "The model failed to answer. See the server's log."
                    raise Refusal(500, "internal_error", message, cause=cause)
                case Refused():
                    raise refusal_of(reply)
        raise Refusal(503, "unavailable", "No replica could answer. Try again shortly.")
