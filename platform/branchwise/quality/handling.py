"""How much of a question a model handles by itself, and how often it is then wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    groups: int | None = field(default=None, compare=False)
    """How many groups those acted on are from, since a group's answers may all err together."""

    @classmethod
    def from_threshold(cls, table: np.ndarray, threshold: float) -> Self:
        """`table` is from `metrics.tabulate`."""
        sure = table[table["top"] >= threshold]
        return cls(len(table), len(sure), int((sure["accuracy"] == 0).sum()), len(np.unique(sure["group"])))

    @property
    def share(self) -> float:
        return self.acted_on / self.questions

    @property
    def highest_error_rate(self) -> float | None:
        trials = self.groups or self.acted_on
        return highest_rate(self.wrong / self.acted_on * trials, trials) if trials else None


def find_actions(predictions: Sequence[Prediction], tier: Tier, known: KnownQuestions) -> list[str] | None:
    """Returns the actions that callers would get, or None unless every question has costs."""
    if not known.standing(predictions[0].question).policy:
        return None
    actions = [REVIEW] * len(predictions)
    for rows, questions, decisions in decide_predictions(tier, known, predictions):
        if not questions.standings[0].policy:
            return None
        later_warnings = {number: predictions[row].later_warnings for number, row in enumerate(rows)}
        doubts = find_doubts(questions, decisions.winners_NQ, later_warnings)
        for row, (action,), (doubt,) in zip(rows, decisions.actions_NQ, doubts, strict=True):
            actions[row] = REVIEW if doubt else action
    return actions


def handled_by_costs(predictions: Sequence[Prediction], tier: Tier, known: KnownQuestions) -> Handled | None:
    """Counts the actions that callers would get. None unless each is an answer or `review`."""
    actions = find_actions(predictions, tier, known) or []
    acted = [pair for pair in zip(predictions, actions, strict=False) if pair[1] != REVIEW]
    if not actions or any(action not in each.question.outcomes for each, action in acted):
        return None
    wrong = sum(action != prediction.gold_name for prediction, action in acted)
    return Handled(len(predictions), len(acted), wrong, len({each.group for each, _ in acted}))
