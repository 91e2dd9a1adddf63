"""What the workers tell the driver. The queue between them imports this, so it imports nothing heavy."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

SECONDS_BETWEEN_NOTICES = 10


@dataclass(frozen=True)
class Notice:
    """A line for the driver to log."""

    text: str
    level: int = logging.INFO


class ReadingProgress:
    """Tells now and then how many of its records an exact fit has read."""

    def __init__(self, tell: Callable[[Notice], None], total: int, done: int = 0) -> None:
        self._tell = tell
        self._total = total
        self._done = done
        self._told_at = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._told_at > SECONDS_BETWEEN_NOTICES:
            self._tell(Notice(f"Read {self._done:,} of {self._total:,} records"))
            self._told_at = time.monotonic()


@dataclass(frozen=True)
class Encoded:
    """Texts that an exact fit has read, with an array of their last layer's vectors."""

    texts: list[str]
    vectors: Any


@dataclass(frozen=True)
class StepReport:
    """A step's metrics. With none, the workers are about to take the step after this one."""

    step: int
    doing: str
    metrics: Mapping[str, float]
