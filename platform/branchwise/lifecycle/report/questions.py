"""What the report shows of one question: thresholds, each answer's precision and recall, and confusions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from branchwise.contract.json import as_text
from branchwise.contract.requests import MAX_OPTIONS, Noul, Score
from branchwise.quality import metrics
from branchwise.quality.handling import Handled
from branchwise.quality.predictions import Prediction

THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
MAX_CONFUSIONS = 10
CURVE_POINTS = 120


def excerpt(content: Any, characters: int = 400) -> str:
    text = as_text(content)
    return text if len(text) <= characters else f"{text[:characters]}… ({len(text):,} characters)"


def outcome_name(prediction: Prediction, outcome: int) -> str:
    question = prediction.question
    if isinstance(question, Score):
        return f"{outcome}: {as_text(question.criteria[outcome])}"
    return ("no", "yes")[outcome] if isinstance(question, Noul) else question.outcomes[outcome]


@dataclass(frozen=True)
class OptionFigures:
    """How often one answer was the label, how often the model gave it, and how often both."""

    name: str
    labelled: int
    given: int
    right: int

    @property
    def precision(self) -> float | None:
        return self.right / self.given if self.given else None

    @property
    def recall(self) -> float | None:
        return self.right / self.labelled if self.labelled else None


@dataclass(frozen=True)
class QuestionSection:
    """One question's tables and charts."""

    wording: str | None
    """None if it differs from record to record."""
    thresholds: dict[float, Handled]
    options: list[OptionFigures]
    """Empty if the records have menus of their own, since then no option recurs."""
    confusions: Counter[tuple[int, int]]
    """The counts by label and answer, each a place in `options`."""
    risk: list[list[float]]

    @classmethod
    def build(cls, predictions: Sequence[Prediction], table: np.ndarray) -> Self:
        wordings = {as_text(prediction.question.instructions or "") for prediction in predictions}
        wording = excerpt(wordings.pop(), 200) if len(wordings) == 1 else None
        return cls(wording, _thresholds(table), *_by_option(predictions), _risk_curve(table))

    @property
    def weakest_first(self) -> list[OptionFigures]:
        """By recall. Those that no case should get come last."""
        return sorted(self.options, key=lambda option: (option.recall is None, option.recall))

    @property
    def least_precise(self) -> OptionFigures:
        return min(self.options, key=lambda option: (option.precision is None, option.precision))

    @property
    def mistakes(self) -> list[tuple[str, str, int]]:
        """The commonest, each as its label, its answer and its count."""
        wrong = [(*pair, count) for pair, count in self.confusions.most_common() if pair[0] != pair[1]]
        names = [option.name for option in self.options]
        return [(names[label], names[answer], count) for label, answer, count in wrong[:MAX_CONFUSIONS]]


def _thresholds(table: np.ndarray) -> dict[float, Handled]:
    """Leaves out a threshold that gives the same as the one below it, unless the first sentence names it."""
    rows: dict[float, Handled] = {}
    for threshold in THRESHOLDS:
        handled = Handled.from_threshold(table, threshold)
        if handled not in rows.values() or threshold == metrics.CONFIDENT:
            rows[threshold] = handled
    return rows


def _by_option(predictions: Sequence[Prediction]) -> tuple[list[OptionFigures], Counter[tuple[int, int]]]:
    menus = [[outcome_name(each, outcome) for outcome in range(len(each.logits))] for each in predictions]
    names = list(dict.fromkeys(name for menu in menus for name in menu))
    if len(names) > MAX_OPTIONS or len(set(map(frozenset, menus))) > max(1, len(menus) // 2):
        return [], Counter()
    indices = {name: index for index, name in enumerate(names)}
    pairs = [
        (indices[menu[prediction.gold]], indices[menu[prediction.answer]])
        for prediction, menu in zip(predictions, menus, strict=True)
    ]
    confusions = Counter(pairs)
    labelled = Counter(label for label, _ in pairs)
    given = Counter(answer for _, answer in pairs)
    options = [
        OptionFigures(excerpt(name, 80), labelled[index], given[index], confusions[index, index])
        for name, index in indices.items()
    ]
    return options, confusions


def _risk_curve(table: np.ndarray) -> list[list[float]]:
    risk, coverage = metrics.risk_and_coverage(table, torch.ones(len(table), 1, dtype=torch.float64))
    chosen = np.unique(np.linspace(0, len(risk) - 1, CURVE_POINTS).round().astype(int))
    return torch.cat([coverage, risk], 1)[chosen].tolist()
