"""Taking in outcomes. None is acknowledged before the store has it."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from branchwise.contract.redaction import Redactor
from branchwise.decisions.entries import Outcome
from branchwise.decisions.log import DecisionLog, line_of
from branchwise.storage import Place
from branchwise_serve.settings import DecisionSettings
from branchwise_serve.wire import Refusal

STORING_SECONDS = 20
MOST_WAITING = 100_000


class Inbox:
    """Requests that arrive during one write share the next file."""

    def __init__(self, settings: DecisionSettings) -> None:
        self._log, self._redactor = DecisionLog(Place(settings.location)), Redactor(settings.redact)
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
        if fault := writing.result() if writing.done() else TimeoutError():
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
