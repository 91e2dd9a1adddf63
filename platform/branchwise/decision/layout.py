"""Where each question's answers lie in a row of logits, and all else about them that no state changes.

Shapes: N states, Q questions, P the outcomes of all the questions, end to end.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from branchwise.contract.answers import QuestionWarning
from branchwise.contract.costs import REVIEW, ActionPolicy
from branchwise.contract.requests import Question
from branchwise.decision.scaling import Scaling
from branchwise.formats.manifest import Calibration


class InWords(NamedTuple):
    """Where an asked question is among the words tier's, and where its outcomes are in that tier's logits."""

    question: int
    columns: list[int]


class Standing(NamedTuple):
    """The costs that apply to an asked question, and the warnings that its answer gets."""

    policy: ActionPolicy | None
    """The question's costs, carried over to the menu that was asked."""
    warnings: list[QuestionWarning]
    redacted: Question
    """The question as the model reads it."""
    outcomes: list[str]
    """By the caller's own names."""
    in_words: InWords | None = None
    min_lead: float | None = None
    """If a student has taken it over, the lead from which that answers."""


class Priced(NamedTuple):
    """A question's policy, which reads its `columns` and chooses among its `actions`."""

    question: int
    columns: np.ndarray
    policy: ActionPolicy
    actions: np.ndarray


def measure_leads(p_NK: np.ndarray) -> np.ndarray:
    """Returns how far each top probability is above the next, which tells best whether a teacher agrees."""
    return np.asarray(np.diff(np.partition(p_NK, -2, 1)[:, -2:])[:, 0])


class QuestionLayout:
    """The arrays with which one call works on every question of every state."""

    def __init__(self, standings: Sequence[Standing], out_of_scope: Collection[str]) -> None:
        counts = [len(standing.outcomes) for standing in standings]
        starts = list(accumulate(counts, initial=0))
        self.spans = [slice(start, end) for start, end in pairwise(starts)]
        self.counts_Q = np.array(counts)
        self.starts_Q = np.array(starts[:-1])
        self.indices_1Q = np.arange(len(counts))[None]
        self.levels_P = np.array([level for count in counts for level in range(count)])
        self.is_out_of_scope_P = np.array(
            [name in out_of_scope for one in standings for name in one.outcomes]
        )

        are_scores = [standing.redacted.type == "score" for standing in standings]
        self.is_score_Q = np.array(are_scores) if any(are_scores) else None
        # The mean distance of a level from the middle, or a guess's chance of being wrong.
        spreads = (
            k * k // 4 / k if is_so else 1 - 1 / k for k, is_so in zip(counts, are_scores, strict=True)
        )
        self.uniform_spreads_Q = np.array([spread or 1.0 for spread in spreads])

        self._redacted = [standing.redacted for standing in standings]
        self._scalings: list[Scaling] = []
        # A question that the words lack points at their first, and is never taken from there.
        places = [one.in_words or InWords(0, [0] * len(one.outcomes)) for one in standings]
        self.has_words_Q = np.array([bool(standing.in_words) for standing in standings])
        self.all_have_words = bool(self.has_words_Q.all())
        self.words_questions_Q = np.array([place.question for place in places])
        self.words_columns_P = np.array([column for place in places for column in place.columns])
        self.min_leads = [standing.min_lead for standing in standings]
        self.untrained: list[int] = []
        self.priced: list[Priced] = []
        self.default_actions_1Q = np.empty((1, len(counts)), object)
        for index, standing in enumerate(standings):
            kinds = [warning.type for warning in standing.warnings]
            if "untrained_question" in kinds or "untrained_option" in kinds:
                self.untrained.append(index)
            if "costs_lost" in kinds:
                self.default_actions_1Q[0, index] = REVIEW
            if policy := standing.policy:
                in_order = sorted(range(counts[index]), key=standing.outcomes.__getitem__)
                columns = np.array(in_order) + starts[index]
                self.priced.append(Priced(index, columns, policy, np.array(policy.actions, object)))

    def look_up_scaling(self, calibration: Calibration) -> Scaling:
        for scaling in self._scalings:
            if scaling.calibration is calibration:
                return scaling
        scaling = Scaling(calibration, self._redacted)
        self._scalings = [scaling, *self._scalings[:1]]  # the backbone's and the words'
        return scaling

    def sum(self, values_NP: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values_NP, self.starts_Q, 1)

    def max(self, values_NP: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(values_NP, self.starts_Q, 1)

    def spread(self, values_NQ: np.ndarray) -> np.ndarray:
        """Returns (N, P), with each question's value under each of its outcomes."""
        return values_NQ.repeat(self.counts_Q, 1)

    def find_winners(self, p_NP: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the position of each question's first top answer, and its probability."""
        tops_NQ = self.max(p_NP)
        levels_NP = np.where(p_NP == self.spread(tops_NQ), self.levels_P, len(self.levels_P))
        return np.minimum.reduceat(levels_NP, self.starts_Q, 1), tops_NQ
