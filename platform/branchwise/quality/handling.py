"""How much of a question a model handles by itself, and how often it is then wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from branchwise.contract.costs import REVIEW
from branchwise.decision.decide import Tier, find_doubts
from branchwise.decision.questions import KnownQuestions
from branchwise.quality.bootstrap import highest_rate
from branchwise.quality.predictions import Prediction, decide_predictions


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


def handled_by_costs(predictions: Sequence[Prediction], tier: Tier, known: KnownQuestions) -> Handled | None:
    """Counts the actions that callers would get. None unless each is an answer or `review`."""
    if not known.standing(predictions[0].question).policy:
        return None
    are_wrong = []
    for rows, questions, decisions in decide_predictions(tier, known, predictions):
        (standing,) = questions.standings
        if not standing.policy or not set(standing.policy.actions) <= {*standing.outcomes, REVIEW}:
            return None
        later_warnings = {number: predictions[row].later_warnings for number, row in enumerate(rows)}
        doubts = find_doubts(questions, decisions.winners_NQ, later_warnings)
        for row, (action,), (doubt,) in zip(rows, decisions.actions_NQ, doubts, strict=True):
            if action != REVIEW and not doubt:
                are_wrong.append(action != standing.outcomes[predictions[row].gold])
    return Handled(len(predictions), len(are_wrong), sum(are_wrong))
