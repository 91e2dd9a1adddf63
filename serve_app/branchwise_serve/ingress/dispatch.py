"""Getting a valid request answered: by its version or the canary, and by another replica if one fails."""

import asyncio
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from branchwise.contract.json import as_text
from branchwise.contract.requests import Request
from branchwise.decision.batch import write_responses
from branchwise.decision.tiers import Referral, refer
from branchwise.loading.resolve import ResolvedModel
from branchwise_serve.control.routes import Route
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.ingress.body import Refusal
from branchwise_serve.ingress.pool import NoReplica, Pool
from branchwise_serve.ingress.view import View
from branchwise_serve.messages import Answered, BrokenReplica, Failed, Refused, ReplicaRequest
from branchwise_serve.observability.canary import Comparison, Side
from branchwise_serve.observability.metrics import Monitor

ATTEMPTS = 2
MAX_SECONDS = 900
MAX_MIRRORS = 64


@dataclass(frozen=True)
class Routed:
    """A valid request, with the route that its name had when it arrived."""

    request: Request
    size: int
    arrived: float
    table: RoutingTable
    route: Route
    x_ask: Literal["all"] | list[str] | None = None
    """The ids by which the caller named the request's questions. Only the route's own version knows them."""


def make_refusal(refused: Refused) -> Refusal:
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
        x_ask = routed.x_ask if model is route.model else None
        job = ReplicaRequest(model.uri, routed.request, routed.size, waited, is_mirror, x_ask=x_ask)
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
        if answered.decisions:
            answered = await self._escalate(routed, model, answered, is_mirror)
        side.seconds.append(time.monotonic() - started)
        self._monitor.answered(model.name, route.pool, answered, is_mirror)
        return answered

    async def _escalate(
        self, routed: Routed, model: ResolvedModel, own: Answered, is_mirror: bool
    ) -> Answered:
        """Returns the response with the later tiers' answers in it. Their faults never fail the request."""
        assert own.decisions
        started = time.monotonic()
        questions = model.questions.prepare(routed.request.questions)
        state = routed.request.state if own.read_state is None else own.read_state
        for later in routed.route.later_tiers[model.uri]:
            for referral in refer(questions, own.decisions, [state]):
                outcome = await self._carry(referral, routed, later, is_mirror)
                for reason in () if is_mirror else referral.reasons.values():
                    self._monitor.escalations.labels(model.name, reason, outcome).inc()
        (response,) = write_responses(questions, own.decisions, [own.response["usage"]["input_tokens"]])
        return replace(
            own, response=response, seconds={**own.seconds, "escalate": time.monotonic() - started}
        )

    async def _carry(self, referral: Referral, routed: Routed, later: ResolvedModel, is_mirror: bool) -> str:
        """Has a later tier's pool settle a referral. Returns what became of it."""
        pool = routed.route.escalation_pool
        (state,) = referral.states
        request = Request.model_construct(state=state, questions=referral.questions.by_id)
        size = len(as_text(state)) + referral.questions.num_bytes
        waited = 0 if is_mirror else time.monotonic() - routed.arrived
        job = ReplicaRequest(later.uri, request, size, waited, is_mirror, is_escalated=True)
        try:
            answered = await self._call(self._pools[pool], later, job, may_wait=False)
        except Refusal as refusal:
            referral.fall_back(refusal.message)
            if refusal.cause:
                self._monitor.log("escalation_error", model=later.name, cause=refusal.cause)
            return refusal.reason
        assert answered.decisions
        referral.settle(answered.decisions)
        self._monitor.answered(later.name, pool, answered, is_mirror)
        return "answered"

    async def _call(
        self, pool: Pool, model: ResolvedModel, job: ReplicaRequest, may_wait: bool = True
    ) -> Answered:
        """Without `may_wait`, a pool with no replica is woken for later requests, and this one is refused."""
        for _ in range(ATTEMPTS):
            if not (may_wait or pool.replicas):
                pool.start_waking()
                break
            try:
                async with asyncio.timeout(MAX_SECONDS):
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
                    raise make_refusal(reply)
        raise Refusal(503, "unavailable", "No replica could answer. Try again shortly.")
