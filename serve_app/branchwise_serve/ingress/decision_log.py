"""Writing the decision log.

A decision is acknowledged once it is in the journal, so a slow store never delays an answer. An outcome is
acknowledged only once the store has it.
"""

import asyncio
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from branchwise.contract.answers import Wire
from branchwise.contract.costs import REVIEW
from branchwise.contract.json import as_text
from branchwise.formats.decision_log import DecisionLog, Outcome, dump_line
from branchwise.formats.journal import JournalWriter
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.rendering import Askable
from branchwise.storage.location import Location
from branchwise_serve.ingress.body import INLINE_BYTES
from branchwise_serve.ingress.exploration import explore
from branchwise_serve.ingress.log_entries import CPU_DEADLINE, LogLineMaker, OutOfTime
from branchwise_serve.ingress.refusal import Refusal
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import DecisionSettings

MAX_JOURNAL_BYTES = 2**30
MAX_INLINE_SECONDS = 0.02
OFF_LOOP_SECONDS = 60
MAX_LINE_MAKERS = 16
EXPIRE_SECONDS = 3600
CLOSING_SECONDS = 120
# A question to explore that none of this many requests has asked is probably mistyped.
REQUESTS_TO_BE_ASKED = 1000

STORING_SECONDS = 20
MAX_WAITING = 100_000


class DecisionLogger:
    """Samples decisions, explores on them and journals them. In the background it stores the journal."""

    def __init__(self, settings: DecisionSettings, monitor: Monitor) -> None:
        self._settings = settings
        self._monitor = monitor
        self._rng = random.Random()
        self._log = DecisionLog(Location(settings.location))
        self._journal = JournalWriter(self._log.journal)
        self._journal_bytes = 0
        self._journal_fault: str | None = None
        self._makers: dict[tuple[object, ...], LogLineMaker] = {}
        self._threads = ThreadPoolExecutor(thread_name_prefix="redact")
        self._off_loop_until = -math.inf
        self._is_closing = asyncio.Event()
        self._expired_at = -math.inf
        self._requests = 0
        self._never_asked = set(settings.explore)
        self._written = monitor.decisions.labels("written")
        self._dropped = monitor.decisions.labels("dropped")
        self.task = asyncio.create_task(self._keep_storing())

    async def note(
        self,
        request_id: str,
        models: Sequence[ResolvedModel],
        request: Askable,
        size: int,
        response: Wire,
        may_log: bool = True,
    ) -> tuple[Wire, bool]:
        """Returns the response to send, whose actions exploration may change, and whether it is logged.

        `models` are the version that answered, and any that it escalated to. `size` is the request's bytes.
        """
        if self._never_asked:
            self._look_for_explored(request)
        if may_log and self._rng.random() < self._settings.share:
            explored, propensities = self._explore(request, response, is_logged=True)
            try:
                make_line = self._find_maker(models).make_line
                await self._append(partial(make_line, request_id, request, explored, propensities), size)
            except Exception as error:
                self._dropped.inc()
                cause = type(error).__name__  # any other error's text may quote the request
                if isinstance(error, OSError):
                    cause = self._journal_fault = f"The journal cannot be written: {error}"
                self._monitor.log("decision_dropped", request_id=request_id, cause=cause)
            else:
                self._written.inc()
                self._journal_fault = None
                return explored, True
        return self._explore(request, response, is_logged=False)[0], False

    def _find_maker(self, models: Sequence[ResolvedModel]) -> LogLineMaker:
        patterns = [*self._settings.redact.items(), *(one for m in models for one in m.redaction.items())]
        key = models[0].uri, *patterns
        if key not in self._makers:
            if len(self._makers) >= MAX_LINE_MAKERS:
                self._makers.clear()
            self._makers[key] = LogLineMaker(models[0], patterns)
        return self._makers[key]

    async def _append(self, make_line: Callable[[], bytes], size: int) -> None:
        if self._journal_bytes >= MAX_JOURNAL_BYTES:
            raise OSError(f"it has reached its limit of {MAX_JOURNAL_BYTES:,} bytes.")
        line = self._make_inline(make_line) if size <= INLINE_BYTES else None
        if line is None:
            line = await asyncio.get_running_loop().run_in_executor(self._threads, make_line)
        self._journal.append(line)
        self._journal_bytes += len(line)

    def _make_inline(self, make_line: Callable[[], bytes]) -> bytes | None:
        """A thread delays each reply, so it is only for while a slow pattern would hold up other requests."""
        if time.monotonic() < self._off_loop_until:
            return None
        token = CPU_DEADLINE.set(time.thread_time() + MAX_INLINE_SECONDS)
        try:
            return make_line()
        except OutOfTime:
            self._off_loop_until = time.monotonic() + OFF_LOOP_SECONDS
            return None
        finally:
            CPU_DEADLINE.reset(token)

    def _explore(
        self, request: Askable, response: Wire, is_logged: bool
    ) -> tuple[Wire, dict[str, dict[str, float]]]:
        """Returns a copy of the response with its actions, and each explored question's propensities."""
        rates = {name: rate for name, rate in self._settings.explore.items() if name in request.questions}
        if not rates:
            return response, {}
        answers = response["answers"] | {name: dict(response["answers"][name]) for name in rates}
        is_flagged = "x_warnings" in response
        # An experiment that is not logged teaches nothing, and a flagged state is no place for one.
        may_explore = is_logged and not is_flagged
        rng = self._exploring_rng(request)
        propensities = {}
        for name, rate in rates.items():
            if is_flagged:  # with no costs too, since the caller acts on an explored question
                answers[name]["x_action"] = REVIEW
            propensities[name] = explore(answers[name], rate if may_explore else 0, rng)
        return response | {"answers": answers}, propensities

    def _exploring_rng(self, request: Askable) -> random.Random:
        seed = self._settings.explore_seed
        return self._rng if seed is None else random.Random(f"{seed} {as_text(request.state)}")

    def _look_for_explored(self, request: Askable) -> None:
        self._requests += 1
        self._never_asked.difference_update(request.questions)
        if self._requests >= REQUESTS_TO_BE_ASKED:
            names = ", ".join(sorted(self._never_asked))
            message = f"No request has had the question {names}. Check the id given to --explore."
            self._monitor.alert("", "never_explored", message if names else None)

    async def _keep_storing(self) -> None:
        """Stores the machine's whole journal, and so whatever an ingress that died has left in it."""
        seconds = self._settings.flush_seconds / 2
        while True:
            is_last = self._is_closing.is_set()
            fault = self._journal_fault
            store = partial(self._log.store_journal, 0 if is_last else seconds)
            # Expiry goes first, and whatever the storing does, since it may be what frees the space.
            steps: list[Callable[[], None]] = [self._expire, store, self._measure_journal]
            for step in steps:
                try:
                    await asyncio.to_thread(step)
                except Exception as error:
                    fault = str(error)[:500]
            self._monitor.alert("", "decision_log_failing", fault)
            if is_last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_closing.wait(), seconds)

    def _expire(self) -> None:
        if time.monotonic() - self._expired_at > EXPIRE_SECONDS:
            self._log.expire()
            self._expired_at = time.monotonic()

    def _measure_journal(self) -> None:
        self._journal_bytes = sum(segment.size() for segment in self._log.segments())

    async def close(self) -> None:
        """Stores the journal. What the store does not take in time stays there."""
        self._journal.close()
        self._is_closing.set()
        await asyncio.wait([self.task], timeout=CLOSING_SECONDS)


class OutcomeWriter:
    """Stores outcomes. Requests that arrive during one write share the next file."""

    def __init__(self, settings: DecisionSettings) -> None:
        self._log = DecisionLog(Location(settings.location))
        self._redact = settings.redact
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outcomes")
        self._one_write_at_a_time = asyncio.Lock()
        self._next: tuple[list[Outcome], asyncio.Task[Exception | None]] | None = None

    async def store(self, outcomes: Sequence[Outcome]) -> None:
        if self._next is None:
            batch: list[Outcome] = []
            self._next = batch, asyncio.create_task(self._write(batch))
        batch, writing = self._next
        if len(batch) >= MAX_WAITING:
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
            try:
                await asyncio.wrap_future(self._thread.submit(self._append, batch))
            except Exception as error:
                return error
            return None

    def _append(self, batch: list[Outcome]) -> None:
        # Read each time, since a promotion, or another endpoint on this log, may have added patterns.
        redactor = self._log.manifest().with_patterns(self._redact.items()).redactor()
        self._log.append("outcomes", (dump_line(outcome.received(redactor)) for outcome in batch))
