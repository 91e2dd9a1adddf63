"""Logging decisions behind the answers' backs: a slow or full store costs entries, and never time."""

import asyncio
import math
import random
import time
from contextlib import suppress
from datetime import UTC, datetime

from branchwise.contract.answers import Response
from branchwise.contract.costs import REVIEW
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Request
from branchwise.decisions.log import DecisionLog, line_of, new_name
from branchwise.locate import Located
from branchwise.storage import Place
from branchwise_serve.exploration import explore
from branchwise_serve.monitoring import Monitor
from branchwise_serve.noted import Noted
from branchwise_serve.settings import DecisionSettings

WAITING_BYTES, FILE_BYTES = 64 * 2**20, 4 * 2**20
EXPIRE_SECONDS = 3600
CLOSING_SECONDS = 120
# A question to explore that none of this many requests has asked is probably mistyped.
REQUESTS_TO_BE_ASKED = 1000


class Recorder:
    def __init__(self, settings: DecisionSettings, monitor: Monitor) -> None:
        self._settings, self._monitor, self._rng = settings, monitor, random.Random()
        self._log = DecisionLog(Place(settings.location))
        self._redactor = Redactor(settings.redact, never_fails=True)
        self._dropped = 0
        self._waiting: list[Noted] = []
        self._bytes = 0
        self._unwritten: tuple[str, list[Noted]] | None = None
        self._is_due, self._is_closing = asyncio.Event(), False
        self._expired_at = -math.inf
        self._requests, self._never_asked = 0, set(settings.explore)
        for fate in ("written", "dropped"):
            monitor.decisions.labels(fate)
        self.task = asyncio.create_task(self._keep_writing())

    def note(self, request_id: str, model: Located, request: Request, body: str) -> tuple[str, bool]:
        """The body to send, in which exploration may have changed an action, and whether it is logged."""
        if self._never_asked:
            self._look_for_explored(request)
        is_logged, propensities = self._rng.random() < self._settings.share, {}
        if is_logged and self._bytes >= WAITING_BYTES:
            self._monitor.decisions.labels("dropped").inc()
            is_logged = False
        if rates := {
            name: rate for name, rate in self._settings.explore.items() if name in request.questions
        }:
            response = Response.model_validate_json(body)
            # An experiment that is not logged teaches nothing, and a flagged state is no place for one.
            may_explore = is_logged and not response.x_warnings
            for name, rate in rates.items():
                if response.x_warnings:  # with no costs too, since the caller acts on an explored question
                    response.answers[name].x_action = REVIEW
                propensities[name] = explore(response.answers[name], rate if may_explore else 0, self._rng)
            body = response.model_dump_json()
        if is_logged:
            noted = Noted(request_id, datetime.now(UTC), model, request.model_dump_json(), body, propensities)
            self._waiting.append(noted)
            self._bytes += noted.size
            if self._bytes >= FILE_BYTES and not self._unwritten:
                self._is_due.set()
        return body, is_logged

    def _look_for_explored(self, request: Request) -> None:
        self._requests += 1
        self._never_asked.difference_update(request.questions)
        if self._requests >= REQUESTS_TO_BE_ASKED:
            names = ", ".join(sorted(self._never_asked))
            message = f"No request has had the question {names}. Check the id given to --explore."
            self._monitor.alert("", "never_explored", message if names else None)

    def _write(self, name: str, batch: list[Noted]) -> int:
        """Returns how many it wrote. One that cannot be made an entry must not hold up the rest."""
        lines = []
        for noted in batch:
            try:
                lines.append(line_of(noted.as_decision(self._redactor)))
            except Exception as error:
                self._monitor.log("decision_dropped", request_id=noted.request_id, cause=type(error).__name__)
        self._log.append("decisions", lines, name)
        return len(lines)

    async def _flush(self) -> None:
        """A batch that fails is kept, and tried again under the same name."""
        for _ in range(1 + bool(self._unwritten)):
            if not self._unwritten and self._waiting:
                self._unwritten, self._waiting = (new_name(), self._waiting), []
            if self._unwritten:
                written = await asyncio.to_thread(self._write, *self._unwritten)
                (_, batch), self._unwritten = self._unwritten, None
                self._bytes -= sum(noted.size for noted in batch)
                self._dropped += len(batch) - written
                self._monitor.decisions.labels("written").inc(written)
                self._monitor.decisions.labels("dropped").inc(len(batch) - written)

    async def _keep_writing(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_due.wait(), self._settings.flush_seconds)
            self._is_due.clear()
            is_last, fault = self._is_closing, None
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
        if lost := len(self._waiting) + (len(self._unwritten[1]) if self._unwritten else 0):
            self._monitor.log("decisions_lost", count=lost)
        return lost + self._dropped
