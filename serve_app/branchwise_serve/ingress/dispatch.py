"""Getting a valid request answered: by its version or the canary, and by another replica if one fails."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from branchwise.contract.answers import Wire
from branchwise.contract.json import as_text
from branchwise.contract.patterns import SlowPatternError
from branchwise.contract.requests import BatchRequest, QuestionsDocument, content_json
from branchwise.decision.batch import write_responses
from branchwise.decision.explain import SpanSearch, VariantBatch
from branchwise.decision.tiers import Referral, refer
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.rendering import surely_fits
from branchwise.remote.address import Endpoint
from branchwise_serve.control.routes import Route
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.ingress.pool import NoReplica, Pool
from branchwise_serve.ingress.refusal import Refusal, make_refusal
from branchwise_serve.ingress.remote import Remotes
from branchwise_serve.ingress.takeover import Questions, Takeovers
from branchwise_serve.ingress.view import View
from branchwise_serve.ingress.words import LoadedWords
from branchwise_serve.messages import (
    SLOW_PATTERN,
    Answered,
    BrokenReplica,
    Failed,
    Refused,
    ReplicaRequest,
    StateCapacity,
)
from branchwise_serve.observability.canary import Comparison, Side
from branchwise_serve.observability.metrics import Monitor

ATTEMPTS = 2
MAX_SECONDS = 900
MAX_MIRRORS = 64


@dataclass(slots=True)
class Routed:
    """A valid request, with the route that its name had when it arrived."""

    request: QuestionsDocument
    """It has its `questions` even if `x_ask` named them, since only the route's own version knows the ids."""
    states: Sequence[Any]
    size: int
    arrived: float
    table: RoutingTable
    route: Route
    is_mirror: bool = False
    may_escalate: bool = True

    @property
    def waited(self) -> float:
        return 0 if self.is_mirror else time.monotonic() - self.arrived

    def asking(self, questions: Questions) -> "Routed":
        return replace(self, request=self.request.model_copy(update={"questions": questions, "x_ask": None}))

    def make_job(self, model: ResolvedModel, rows: Sequence[int], may_be_easy: bool = True) -> ReplicaRequest:
        """Returns the request that asks a replica about those of its states."""
        states, size = self.states, self.size
        if len(rows) < len(states):
            states = [states[row] for row in rows]
            size = max(0, size - _count_bytes(self.states) + _count_bytes(states))
        return ReplicaRequest(
            model.serving_key,
            self.request,
            states,
            size,
            self.waited,
            self.is_mirror,
            x_ask=self.request.x_ask if model is self.route.model else None,
            positions=rows if isinstance(self.request, BatchRequest) else None,
            may_be_easy=may_be_easy,
        )


def _count_bytes(states: Sequence[Any]) -> int:
    return sum(map(len, map(as_text, states)))


def _make_failure(cause: str) -> Refusal:
    return Refusal(500, "internal_error", "The model failed to answer. See the server's log.", cause=cause)


class Dispatcher:
    """Has the words or a replica answer each request, and during a trial mirrors it to the other version."""

    def __init__(self, pools: Mapping[str, Pool], view: View, monitor: Monitor) -> None:
        self._pools = pools
        self._view = view
        self._monitor = monitor
        self.remotes = Remotes()
        self._takeovers = Takeovers(lambda: view.breaches, monitor)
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

    async def explain(
        self, routed: Routed, model: ResolvedModel, responses: Sequence[Wire]
    ) -> list[SpanSearch]:
        """Has the tier that gave each answer try variants of its state. No figure or log counts those."""
        searches = []
        with self._view.using(routed.table):
            for state, response in zip(routed.states, responses, strict=True):
                search = await asyncio.to_thread(SpanSearch, state, response, model.manifest)
                searches.append(search)
                while batches := await asyncio.to_thread(search.list_batches):
                    for batch in batches:
                        search.note(batch, await self._ask_variants(routed, model, batch))
        return searches

    async def _ask_variants(self, routed: Routed, model: ResolvedModel, batch: VariantBatch) -> list[Wire]:
        questions = {name: routed.request.questions[name] for name in batch.question_ids}
        request = QuestionsDocument.model_construct(questions=questions)
        states = batch.states
        size = _count_bytes(states) + sum(map(len, map(content_json, questions.values())))
        variants = Routed(
            request, states, size, time.monotonic(), routed.table, routed.route, may_escalate=False
        )
        try:
            if not batch.is_escalated:
                return (await self._ask_version(variants, model)).responses
            if not model.manifest.takeover:  # a teacher reads what the caller sent
                variants.states = await asyncio.to_thread(list, map(model.read_state, states))
            _, answered = await self._ask_larger(variants, model, range(len(states)))
            return answered.responses
        except Refusal as refusal:
            if refusal.status != 400 or len(states) == 1:
                raise
        # Together they were past what one batch may compute.
        halves = states[: len(states) // 2], states[len(states) // 2 :]
        return [
            one
            for half in halves
            for one in await self._ask_variants(routed, model, batch._replace(states=half))
        ]

    async def _mirror(
        self, routed: Routed, model: ResolvedModel, side: Side, first: Answered, both: Comparison
    ) -> None:
        tried = routed.route.tried
        assert tried
        try:
            with self._view.using(routed.table):
                second = await self._ask(replace(routed, is_mirror=True), model, side)
        except Refusal:
            return
        differing = both.compare(first, second)
        self._monitor.compared.labels(tried.name, "false").inc(differing)
        self._monitor.compared.labels(tried.name, "true").inc(len(first.winners) - differing)

    async def _ask(self, routed: Routed, model: ResolvedModel, side: Side | None = None) -> Answered:
        route = routed.route
        started = time.monotonic()
        if side:
            side.requests += 1
        try:
            if takeover := model.manifest.takeover:
                student = partial(self._ask_student, routed, model)
                teacher = partial(self._ask_teacher, routed, model)
                questions, count = routed.request.questions, len(routed.states)
                answered = await self._takeovers.answer(
                    model.name, takeover, questions, count, routed.size, student, teacher, routed.is_mirror
                )
            else:
                answered = await self._ask_version(routed, model)
        except Refusal as refusal:
            if side:
                side.refused += refusal.status == 529
                side.errors += refusal.status in (500, 503)
            if model is route.tried and refusal.status in (500, 503):  # no caller sees it
                self._monitor.canary_failed(model.name, refusal.reason, refusal.cause)
            raise
        if side:
            side.seconds.append(time.monotonic() - started)
        self._monitor.answered(model.name, route.pool, answered, routed.is_mirror)
        return answered

    async def _ask_version(self, routed: Routed, model: ResolvedModel) -> Answered:
        if words := self._view.words.loaded.get(model.uri):
            return await self._ask_words_first(routed, model, words)
        return await self._ask_replica(routed, model, range(len(routed.states)))

    async def _ask_student(self, routed: Routed, model: ResolvedModel, questions: Questions) -> Answered:
        return await self._ask_version(routed.asking(questions), model)

    async def _ask_teacher(
        self, routed: Routed, model: ResolvedModel, questions: Questions, rows: Sequence[int]
    ) -> Sequence[Wire]:
        if endpoint := model.endpoint:
            replies = await asyncio.gather(
                *(self.remotes.ask(endpoint, routed.states[row], questions) for row in rows)
            )
            return [reply.model_dump() for reply in replies]
        teacher, answered = await self._ask_larger(routed.asking(questions), model, rows)
        self._monitor.answered(teacher.name, routed.route.escalation_pool, answered, routed.is_mirror)
        return answered.responses

    async def _ask_larger(
        self, routed: Routed, model: ResolvedModel, rows: Sequence[int]
    ) -> tuple[ResolvedModel, Answered]:
        larger, pool = routed.route.larger[model.uri], self._pools[routed.route.escalation_pool]
        answered = await self._call(pool, larger, routed.make_job(larger, rows))
        assert isinstance(answered, Answered)
        return larger, answered

    async def _ask_replica(
        self, routed: Routed, model: ResolvedModel, rows: Sequence[int], may_be_easy: bool = True
    ) -> Answered:
        job = routed.make_job(model, rows, may_be_easy)
        answered = await self._call(self._pools[routed.route.pool], model, job, not model.manifest.takeover)
        assert isinstance(answered, Answered)
        return await self._escalate(routed, model, answered) if answered.decisions else answered

    async def _ask_words_first(self, routed: Routed, model: ResolvedModel, words: LoadedWords) -> Answered:
        """Only the states that the words leave, or that may be too long, go to a replica."""
        request, states, known = routed.request, routed.states, words.model.questions
        knows_ids = model is routed.route.model
        questions = known.prepare_request(request) if knows_ids else known.prepare(request.questions)
        capacity = words.state_capacities.get(questions)
        if capacity is None:
            if not words.knows(questions):
                return await self._ask_replica(routed, model, range(len(states)))
            reply = await self._call(self._pools[routed.route.pool], model, routed.make_job(model, []))
            assert isinstance(reply, StateCapacity)
            capacity = words.state_capacities[questions] = reply.tokens
        started = time.monotonic()
        try:
            states = await words.read_states(states, routed.size)
            short = [row for row, state in enumerate(states) if surely_fits(state, capacity)]
            if not short:
                return await self._ask_replica(routed, model, range(len(states)))
            found, written = await words.answer(questions, [states[row] for row in short], routed.size)
        except SlowPatternError:
            raise make_refusal(SLOW_PATTERN) from None
        except Refusal:
            raise
        except Exception as error:
            raise _make_failure(repr(error)[:500]) from None
        easy = [short[row] for row in found]
        by_words = Answered(written.responses, {"words": time.monotonic() - started}, None, written.decisions)
        by_replica = None
        if len(easy) < len(states):
            hard = sorted(set(range(len(states))).difference(easy))
            by_replica = await self._ask_replica(routed, model, hard, may_be_easy=len(short) < len(states))
        if by_words.decisions:
            by_words.read_states = [states[row] for row in easy]
            by_words = await self._escalate(routed, model, by_words)
        if by_replica is None:
            return by_words
        by_row = dict(zip(easy + hard, by_words.responses + by_replica.responses, strict=True))
        responses = [by_row[row] for row in range(len(states))]
        return Answered(responses, {**by_words.seconds, **by_replica.seconds}, by_replica.work)

    async def _escalate(self, routed: Routed, model: ResolvedModel, answered: Answered) -> Answered:
        """Returns the responses with the larger model's answers in them. Its faults never fail a request."""
        assert answered.decisions and answered.read_states
        if not routed.may_escalate:
            return Answered(answered.responses, answered.seconds, answered.work)
        started = time.monotonic()
        questions = model.questions.prepare(routed.request.questions)
        referrals = list(refer(questions, answered.decisions, answered.read_states))
        if model.manifest.takeover:  # `Takeovers` asks its teacher
            for referral in referrals:
                for row, (name, reason) in product(
                    referral.rows, zip(referral.questions.by_id, referral.reasons.values(), strict=True)
                ):
                    answered.responses[row]["answers"][name]["x_escalated"] = reason
            return Answered(answered.responses, answered.seconds, answered.work)
        if endpoint := model.endpoint:
            parts = [part for referral in referrals for part in referral.split()]
            await asyncio.gather(*(self._carry_remotely(part, routed, model, endpoint) for part in parts))
        elif larger := routed.route.larger.get(model.uri):
            await asyncio.gather(*(self._carry(referral, routed, model, larger) for referral in referrals))
        tokens = [response["usage"]["input_tokens"] for response in answered.responses]
        responses = write_responses(questions, answered.decisions, tokens)
        return Answered(
            responses, {**answered.seconds, "escalate": time.monotonic() - started}, answered.work
        )

    async def _carry(
        self, referral: Referral, routed: Routed, model: ResolvedModel, larger: ResolvedModel
    ) -> None:
        """Has the larger model's pool settle a referral. Only a state that it fails on falls back."""
        pool = routed.route.escalation_pool
        request = QuestionsDocument.model_construct(questions=referral.questions.by_id)
        size = _count_bytes(referral.states) + referral.questions.num_bytes
        job = ReplicaRequest(
            larger.serving_key, request, referral.states, size, routed.waited, routed.is_mirror, True
        )
        try:
            answered = await self._call(self._pools[pool], larger, job, may_wait=False)
        except Refusal as refusal:
            if refusal.status in (400, 500) and len(referral.rows) > 1:
                await asyncio.gather(*(self._carry(half, routed, model, larger) for half in referral.halve()))
                return
            self._fall_back(referral, refusal, larger.name)
            outcome = refusal.reason
        else:
            assert isinstance(answered, Answered) and answered.decisions
            referral.settle(answered.decisions)
            self._monitor.answered(larger.name, pool, answered, routed.is_mirror)
            outcome = "answered"
        self._count(referral, routed, model, outcome)

    async def _carry_remotely(
        self, referral: Referral, routed: Routed, model: ResolvedModel, endpoint: Endpoint
    ) -> None:
        outcome = "answered"
        try:
            referral.settle_remotely(
                await self.remotes.ask(endpoint, referral.states[0], referral.questions.by_id)
            )
        except Refusal as refusal:
            self._fall_back(referral, refusal, endpoint.url)
            outcome = refusal.reason
        self._count(referral, routed, model, outcome)

    def _fall_back(self, referral: Referral, refusal: Refusal, larger_name: str) -> None:
        referral.fall_back(refusal.message)
        if refusal.cause:
            self._monitor.log("escalation_error", model=larger_name, cause=refusal.cause)

    def _count(self, referral: Referral, routed: Routed, model: ResolvedModel, outcome: str) -> None:
        for reason in () if routed.is_mirror else referral.reasons.values():
            self._monitor.escalations.labels(model.name, reason, outcome).inc(len(referral.rows))

    async def _call(
        self, pool: Pool, model: ResolvedModel, job: ReplicaRequest, may_wait: bool = True
    ) -> Answered | StateCapacity:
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
                case Answered() | StateCapacity():
                    return reply
                case BrokenReplica():
                    self._monitor.retries.labels(model.name).inc()
                case Failed(cause):
                    raise _make_failure(cause)
                case Refused():
                    raise make_refusal(reply)
        raise Refusal(503, "unavailable", "No replica could answer. Try again shortly.")
