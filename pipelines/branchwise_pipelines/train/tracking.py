"""A run's curves reach MLflow from a thread, by way of a file, so an outage neither stalls nor loses them."""

import json
import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from branchwise.errors import BranchwiseError
from branchwise.registry.runs import Point, Run

BATCH_POINTS = 1000
PAUSE_SECONDS = 2
LAST_WAIT_SECONDS = 15

logger = logging.getLogger(__name__)


class Curves:
    def __init__(self, run: Run, path: Path) -> None:
        self._run, self._path = run, path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._points: list[Point] = []
        for line in path.read_text().splitlines() if path.exists() else ():
            with suppress(ValueError):  # a line that a killed driver left half written
                self._points += map(tuple, json.loads(line))
        self._steps = {step for *_, step in self._points}
        self._sent, self._closing = 0, threading.Event()
        self._sender = threading.Thread(target=self._send, daemon=True)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """A step that is taken again after a restart is logged once."""
        if step not in self._steps:
            points = [(name, value, int(time.time() * 1000), step) for name, value in metrics.items()]
            with self._path.open("a") as file:
                file.write(f"\n{json.dumps(points)}")
            self._steps.add(step)
            self._points += points

    def __enter__(self) -> Self:
        self._sender.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.set()
        before = -1
        while self._sender.is_alive() and self._sent > before:
            before = self._sent
            self._sender.join(LAST_WAIT_SECONDS)
        if self._sent < len(self._points):
            logger.warning("Warning: MLflow lacks some metrics. `--resume %s` sends them.", self._run.id)

    def _send(self) -> None:
        is_down = is_last = False
        while not is_last:
            is_last = self._closing.wait(PAUSE_SECONDS)
            try:
                while batch := self._points[self._sent : self._sent + BATCH_POINTS]:
                    self._run.log_points(batch)
                    self._sent += len(batch)
                is_down = False
            except BranchwiseError:
                if not is_down:
                    logger.warning(
                        "Warning: MLflow is not answering. Training goes on, and its metrics are kept."
                    )
                is_down = True
