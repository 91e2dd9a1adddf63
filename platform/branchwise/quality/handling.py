"""How much of a question a model handles by itself, and how often it is then wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from branchwise.contract.costs import REVIEW
from branchwise.decision.guard import Guard
from branchwise.decision.questions import KnownQuestions
from branchwise.decision.tiers import doubts
from branchwise.formats.manifest import Manifest
from branchwise.quality.bootstrap import highest_rate
from branchwise.quality.predictions import Prediction


@dataclass(frozen=True)
class Handled:
    """Of some questions, the answers that would be acted on, and the wrong ones among those."""

    questions: int
    acted_on: int
    wrong: int

    @classmethod
    def from_threshold(cls, table: np.ndarray, threshold: float) -> Self:
        """`table` is from `metrics.tabulate`."""
        right = table["accuracy"][table["top"] >= threshold]
        return cls(len(table), len(right), int((right == 0).sum()))

    @property
    def share(self) -> float:
        return self.acted_on / self.questions

    @property
    def highest_error_rate(self) -> float | None:
        return highest_rate(self.wrong, self.acted_on) if self.acted_on else None


def handled_by_costs(
    predictions: Sequence[Prediction], manifest: Manifest, known: KnownQuestions, guard: Guard | None
) -> Handled | None:
    """Counts the actions that callers would get. None unless each is an answer or `review`."""
    acted_on = 0
    wrong = 0
    for prediction in predictions:
        policy = known.standing(prediction.question).policy
        outcomes = prediction.question.outcomes
        if not policy or not set(policy.actions) <= {*outcomes, REVIEW}:
            return None
        action = policy.cheapest(
            outcomes, np.exp(prediction.log_probabilities(manifest.temperatures)).tolist()
        )
        warnings = []
        if guard and prediction.own_answer is None:  # it does not speak for the larger model
            warnings = guard.warnings(prediction.state, prediction.vector)
        if action != REVIEW and not doubts(manifest, warnings, outcomes[prediction.answer]):
            acted_on += 1
            wrong += action != outcomes[prediction.gold]
    return Handled(len(predictions), acted_on, wrong)
