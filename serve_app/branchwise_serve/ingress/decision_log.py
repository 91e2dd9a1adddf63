"""Writing the decision log.

Decisions are logged off the request path: a slow or full store costs entries, and never time. An outcome is
acknowledged only once the store has it.
"""

import asyncio
import math
import random
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from branchwise.contract.answers import Answer, Response, probabilities_of
from branchwise.contract.costs import REVIEW
from branchwise.contract.hashing import content_hash
from branchwise.contract.json import as_text
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Question, Request
from branchwise.contract.trained import menu_of
from branchwise.formats.decision_log import (
    Decision,
    DecisionLog,
    LoggedAnswer,
    Outcome,
    line_of,
    masked,
    new_name,
)
from branchwise.lifecycle.resolve import ResolvedModel
from branchwise.storage.location import Location
from branchwise_serve.ingress.body import Refusal
from branchwise_serve.ingress.exploration import action_of, explore
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import DecisionSettings

WAITING_BYTES = 64 * 2**20
FILE_BYTES = 4 * 2**20
EXPIRE_SECONDS = 3600
CLOSING_SECONDS = 120
# A question to explore that none of this many requests has asked is probably mistyped.
REQUESTS_TO_BE_ASKED = 1000

STORING_SECONDS = 20
MOST_WAITING = 100_000


@dataclass(frozen=True)
class PendingDecision:
    """A decision that waits to be written. The request's own task does no more than note these."""

    request_id: str
    time: datetime
    model: ResolvedModel
    request: str
    response: str
    propensities: Mapping[str, dict[str, float]]

    @property
    def size(self) -> int:
        return len(self.request) + len(self.response)

    def as_decision(self, redactor: Redactor) -> Decision:
        asked = Request.model_validate_json(self.request)
        redacted = Request.model_validate_json(self.request)
        redactor.apply(redacted)
        response = Response.model_validate_json(self.response)
        return Decision(
            request_id=self.request_id,
            time=self.time,
            model=self.model.uri,
            state=redacted.state,
            warnings=[warning.type for warning in response.x_warnings],
            answers={
                name: self._logged(name, question, redacted.questions[name], response.answers[name])
                for name, question in asked.questions.items()
            },
        )

    def _logged(self, name: str, asked: Question, redacted: Question, answer: Answer) -> LoggedAnswer:
        chances = probabilities_of(answer)
        action = action_of(answer)
        renamed = dict(zip(chances, redacted.outcomes, strict=True))
        propensities = self.propensities.get(name, {action: 1.0})
        policy = self.model.questions.standing(asked).policy
        acted_on: str | None = None
        if action in chances:
            acted_on = action
        elif policy:
            acted_on = policy.answer_behind(action)
        answered_by = None
        if escalation := self.model.manifest.escalation:
            answered_by = escalation.to if answer.x_escalated else self.model.uri
        return LoggedAnswer(
            answered_by=answered_by,
            warnings=[warning.type for warning in answer.x_warnings],
            question=redacted,
            content_hash=content_hash(asked),
            probabilities=list(chances.values()),
            action=renamed.get(action, action),
            acted_on=None if acted_on is None else renamed[acted_on],
            propensities={renamed.get(option, option): chance for option, chance in propensities.items()},
            masked_options=_masked_options(asked, redacted),
        )


def _masked_options(asked: Question, redacted: Question) -> dict[str, str]:
    options = zip(menu_of(asked), menu_of(redacted), redacted.outcomes, strict=True)
    return {masked(old): outcome for old, new, outcome in options if old != new}


class DecisionLogger:
    """Samples decisions, explores on them, and writes them to the log in the background."""

    def __init__(self, settings: DecisionSettings, monitor: Monitor) -> None:
        self._settings = settings
        self._monitor = monitor
        self._rng = random.Random()
        self._log = DecisionLog(Location(settings.location))
        self._redactor = Redactor(settings.redact, never_fails=True)
        self._dropped = 0
        self._waiting: list[PendingDecision] = []
        self._bytes = 0
        self._unwritten: tuple[str, list[PendingDecision]] | None = None
        self._is_due = asyncio.Event()
        self._is_closing = False
        self._expired_at = -math.inf
        self._requests = 0
        self._never_asked = set(settings.explore)
        for fate in ("written", "dropped"):
            monitor.decisions.labels(fate)
        self.task = asyncio.create_task(self._keep_writing())

    def note(self, request_id: str, model: ResolvedModel, request: Request, body: str) -> tuple[str, bool]:
        """Returns the body to send, whose actions exploration may change, and whether it is logged."""
        if self._never_asked:
            self._look_for_explored(request)
        is_logged = self._rng.random() < self._settings.share
        propensities = {}
        if is_logged and self._bytes >= WAITING_BYTES:
            self._monitor.decisions.labels("dropped").inc()
            is_logged = False
        rates = {name: rate for name, rate in self._settings.explore.items() if name in request.questions}
        if rates:
            response = Response.model_validate_json(body)
            # An experiment that is not logged teaches nothing, and a flagged state is no place for one.
            may_explore = is_logged and not response.x_warnings
            rng = self._exploring_rng(request)
            for name, rate in rates.items():
                if response.x_warnings:  # with no costs too, since the caller acts on an explored question
                    response.answers[name].x_action = REVIEW
                propensities[name] = explore(response.answers[name], rate if may_explore else 0, rng)
            body = response.model_dump_json()
        if is_logged:
            pending = PendingDecision(
                request_id, datetime.now(UTC), model, request.model_dump_json(), body, propensities
            )
            self._waiting.append(pending)
            self._bytes += pending.size
            if self._bytes >= FILE_BYTES and not self._unwritten:
                self._is_due.set()
        return body, is_logged

    def _exploring_rng(self, request: Request) -> random.Random:
        seed = self._settings.explore_seed
        return self._rng if seed is None else random.Random(f"{seed} {as_text(request.state)}")

    def _look_for_explored(self, request: Request) -> None:
        self._requests += 1
        self._never_asked.difference_update(request.questions)
        if self._requests >= REQUESTS_TO_BE_ASKED:
            names = ", ".join(sorted(self._never_asked))
            message = f"No request has had the question {names}. Check the id given to --explore."
            self._monitor.alert("", "never_explored", message if names else None)

    def _write(self, name: str, batch: list[PendingDecision]) -> int:
        """Returns how many it wrote. One that cannot be made an entry must not hold up the rest."""
        lines = []
        for pending in batch:
            try:
                lines.append(line_of(pending.as_decision(self._redactor)))
            except Exception as error:
                self._monitor.log(
                    "decision_dropped", request_id=pending.request_id, cause=type(error).__name__
                )
        self._log.append("decisions", lines, name)
        return len(lines)

    async def _flush(self) -> None:
        """Writes what is waiting. A batch that fails is kept, and tried first, under the same name."""
        batches = 2 if self._unwritten else 1
        for _ in range(batches):
            if not self._unwritten and self._waiting:
                self._unwritten = (new_name(), self._waiting)
                self._waiting = []
            if self._unwritten:
                written = await asyncio.to_thread(self._write, *self._unwritten)
                _, batch = self._unwritten
                self._unwritten = None
                self._bytes -= sum(pending.size for pending in batch)
                self._dropped += len(batch) - written
                self._monitor.decisions.labels("written").inc(written)
                self._monitor.decisions.labels("dropped").inc(len(batch) - written)

    async def _keep_writing(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_due.wait(), self._settings.flush_seconds)
            self._is_due.clear()
            is_last = self._is_closing
            fault = None
            # Expiry goes first, and whatever the writing does, since it may be what makes room.
            for step in (self._expire, self._flush):
                try:
                    await step()
                except Exception as error:
                    fault = str(error)[:500]
            self._monitor.alert("", "decision_log_failing", fault)
            if is_last:
                return

    async def _expire(self) -> None:
        if time.monotonic() - self._expired_at > EXPIRE_SECONDS:
            await asyncio.to_thread(self._log.expire)
            self._expired_at = time.monotonic()

    async def close(self) -> int:
        """Returns how many of the decisions that it acknowledged as logged are not stored."""
        self._is_closing = True
        self._is_due.set()
        await asyncio.wait([self.task], timeout=CLOSING_SECONDS)
        lost = len(self._waiting)
        if self._unwritten:
            lost += len(self._unwritten[1])
        if lost:
            self._monitor.log("decisions_lost", count=lost)
        return lost + self._dropped


class OutcomeWriter:
    """Stores outcomes. Requests that arrive during one write share the next file."""

    def __init__(self, settings: DecisionSettings) -> None:
        self._log = DecisionLog(Location(settings.location))
        self._redactor = Redactor(settings.redact)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outcomes")
        self._one_write_at_a_time = asyncio.Lock()
        self._next: tuple[list[Outcome], asyncio.Task[Exception | None]] | None = None

    async def store(self, outcomes: Sequence[Outcome]) -> None:
        if self._next is None:
            batch: list[Outcome] = []
            self._next = batch, asyncio.create_task(self._write(batch))
        batch, writing = self._next
        if len(batch) >= MOST_WAITING:
            raise Refusal(529, "overloaded", "Too many outcomes are waiting for the store. Send them again.")
        batch += outcomes
        await asyncio.wait([writing], timeout=STORING_SECONDS)
        fault = writing.result() if writing.done() else TimeoutError()
        if fault:
            message = "The outcomes may not have been stored. Send them again."
            raise Refusal(503, "unavailable", message, cause=repr(fault)[:500])

    async def _write(self, batch: list[Outcome]) -> Exception | None:
        async with self._one_write_at_a_time:
            self._next = None
            lines = (line_of(outcome.received(self._redactor)) for outcome in batch)
            try:
                await asyncio.wrap_future(self._thread.submit(self._log.append, "outcomes", lines))
            except Exception as error:
                return error
            return None
