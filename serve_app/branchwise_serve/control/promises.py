"""Alerting when outcomes show that a serving version breaks a promise. It runs in the controller."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence

from branchwise.contract.hashing import stable_hash
from branchwise.formats.decision_log import DecisionLog
from branchwise.loading.resolve import ResolvedModel
from branchwise.storage.location import Location
from branchwise_pipelines.decision_log.join import LogReader, Window
from branchwise_pipelines.decision_log.outcomes import OutcomeCounts
from branchwise_pipelines.feedback import LivePromise
from branchwise_pipelines.feedback.promises import PromiseMonitor
from branchwise_serve.control.routes import Route
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import DecisionSettings

# A longer log is sampled by whole files, whose names say nothing of their outcomes.
MAX_DECISIONS = 200_000
FIRST_MAX_FILES = 2000
# The watcher sleeps this many times as long as its last check took.
REST_RATIO = 20


class PromiseWatcher:
    """Reads the decision log on a thread whenever outcomes have arrived."""

    def __init__(self, settings: DecisionSettings, monitor: Monitor) -> None:
        self._log = DecisionLog(Location(settings.location))
        self._seconds = settings.flush_seconds
        self._monitor = monitor
        self._max_files = FIRST_MAX_FILES
        self._last_read: object = None
        self._broken: list[LivePromise] = []

    def _find_broken(self, models: Mapping[str, ResolvedModel]) -> list[LivePromise]:
        since = min(model.manifest.created for model in models.values()).replace(microsecond=0)
        files = self._log.files("outcomes", since)
        state = sorted(models), len(files), files[-1:], self._max_files > FIRST_MAX_FILES
        if files and state != self._last_read:
            reader = LogReader(self._log, Window(since))
            sample = sorted(reader.decision_files, key=lambda file: stable_hash(file.name))[: self._max_files]
            reader.decision_files = sample
            counts, promises = OutcomeCounts(), PromiseMonitor(models.get)
            for _ in promises.watch(reader.join(counts, reader.find_new_options())):
                pass
            self._broken = [promise for promise in promises.report() if promise.status == "broken"]
            if len(sample) == self._max_files or counts.decisions > MAX_DECISIONS:
                self._max_files = max(1, MAX_DECISIONS * len(sample) // max(len(sample), counts.decisions))
            self._last_read = state
        return self._broken

    async def check(self, routes: Sequence[Route]) -> None:
        models = {route.model.uri: route.model for route in routes if route.model.manifest.promises}
        try:
            broken = await asyncio.to_thread(self._find_broken, models) if models else []
        except Exception as error:  # answers and rollouts go on
            self._monitor.alert("", "promises_unchecked", f"The log cannot be read. {str(error)[:500]}")
            return
        self._monitor.alert("", "promises_unchecked", None)
        for route in routes:
            said = " ".join(promise.describe() for promise in broken if promise.model == route.model.uri)
            self._monitor.alert(route.label, "promise_broken", said or None)

    async def keep_checking(self, get_routes: Callable[[], Sequence[Route]]) -> None:
        while True:
            started = time.monotonic()
            await self.check(get_routes())
            await asyncio.sleep(max(self._seconds, REST_RATIO * (time.monotonic() - started)))
