"""How a canary or a shadow compares with the version that it may replace."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from branchwise_serve.messages import Answered

LATENCIES_KEPT = 2000


@dataclass
class Side:
    """One version's requests, failures and latencies during a trial."""

    requests: int = 0
    errors: int = 0
    refused: int = 0
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=LATENCIES_KEPT))

    def add(self, other: "Side") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.refused += other.refused
        self.seconds = deque([*self.seconds, *other.seconds])

    def summary(self) -> dict[str, Any]:
        p50, p95 = (1000 * np.quantile(self.seconds, [0.5, 0.95])).tolist() if self.seconds else (None, None)
        counts = {"requests": self.requests, "errors": self.errors, "refused": self.refused}
        return counts | {"p50_ms": p50, "p95_ms": p95}


@dataclass
class Comparison:
    """The holder and the candidate, side by side on the requests that went to both."""

    holder: Side = field(default_factory=Side)
    candidate: Side = field(default_factory=Side)
    questions: int = 0
    disagreements: int = 0

    def compare(self, first: Answered, second: Answered) -> int:
        differing = sum(one != other for one, other in zip(first.winners, second.winners, strict=True))
        self.questions += len(first.winners)
        self.disagreements += differing
        return differing

    def add(self, other: "Comparison") -> None:
        self.holder.add(other.holder)
        self.candidate.add(other.candidate)
        self.questions += other.questions
        self.disagreements += other.disagreements

    def summary(self) -> dict[str, Any]:
        return {
            "questions": self.questions,
            "disagreement": self.disagreements / self.questions if self.questions else None,
            "holder": self.holder.summary(),
            "candidate": self.candidate.summary(),
        }
