"""What the workers tell the driver. The queue between them imports this, so it imports nothing heavy."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Notice:
    """A line for the driver to log."""

    text: str
    level: int = logging.INFO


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
