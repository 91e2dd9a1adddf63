"""Showing the workers' progress, and logging their metrics.

Metrics reach MLflow from a thread, by way of a file, so an outage neither stalls nor loses them.
"""

import json
import logging
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from tqdm import tqdm

from branchwise.cluster import session
from branchwise.errors import BranchwiseError
from branchwise.registry.runs import Point, Run
from branchwise.storage.home import home
from branchwise_pipelines.train.messages import Notice, StepReport

BATCH_POINTS = 1000
PAUSE_SECONDS = 2
LAST_WAIT_SECONDS = 15

_BAR = "{desc} {percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"

logger = logging.getLogger(__name__)


def metrics_file(run_id: str) -> Path:
    return home() / "runs" / run_id / "metrics.jsonl"


class MetricsLogger:
    """Logs metrics to a file at once, and from there to the MLflow run in the background."""

    def __init__(self, run: Run, path: Path) -> None:
        self._run = run
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._points: list[Point] = []
        lines = path.read_text().splitlines() if path.exists() else []
        for line in lines:
            with suppress(ValueError):  # a line that a killed driver left half written
                self._points += map(tuple, json.loads(line))
        self._steps = {step for *_, step in self._points}
        self._sent = 0
        self._closing = threading.Event()
        self._sender = threading.Thread(target=self._send, daemon=True)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Logs a step's metrics. A step that is taken again after a restart is logged once."""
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
        is_down = False
        is_last = False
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


def follow(reports: Iterable[Notice | StepReport], num_steps: int, metrics_logger: MetricsLogger) -> None:
    """Shows the workers' reports as a progress bar and log lines, and logs their metrics."""
    bar = None
    validation = ""
    interval = session.progress_interval()
    with ExitStack() as stack:
        for report in reports:
            if isinstance(report, Notice):
                with tqdm.external_write_mode():
                    logger.log(report.level, "%s", report.text)
                continue
            if bar is None:  # made late, so that the time left does not count the workers' start
                bar = tqdm(
                    desc=report.doing,
                    total=num_steps,
                    initial=report.step,
                    bar_format=_BAR,
                    mininterval=interval,
                    miniters=1,
                )
                stack.enter_context(bar)
            if metrics := report.metrics:
                metrics_logger.add(report.step, metrics)
                if "validation.loss" in metrics:
                    validation = f" (validation {metrics['validation.loss']:.3f})"
                if "validation.reward" in metrics:
                    validation = f" (validation reward {metrics['validation.reward']:.3f})"
                rate = metrics["train.tokens_per_second"]
                speed = f"{rate:,.0f} tokens/s" if rate else "on stored states"
                bar.set_postfix_str(f"loss {metrics['train.loss']:.3f}{validation}, {speed}", refresh=False)
            bar.set_description_str(report.doing, refresh=False)
            bar.update(report.step - bar.n)
