"""What the workers tell the driver. The queue between them imports this, so it imports nothing heavy."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    text: str
    level: int = logging.INFO


@dataclass(frozen=True)
class StepReport:
    """With no metrics, the workers are about to take the step after this one."""

    step: int
    doing: str
    metrics: Mapping[str, float]
