"""From logits to calibrated probabilities: each question's biases, its temperature and its bound.

Shapes: N states, Q questions, P the outcomes of all the questions, end to end, K a Score's levels.
"""

from collections.abc import Sequence

import numpy as np

from branchwise.contract.requests import Question
from branchwise.contract.trained import get_menu, nearest, pair_options
from branchwise.formats.manifest import Calibration, QuestionCalibration

TINY = 1e-300
# The uniform's share falls by this part of itself for each unit of the top answer's log-odds. So answers
# keep their order of confidence even where a softmax rounds to 1.
_TIE_BREAK = 1e-6


def compute_uniform_share(rows: int, num_outcomes: int) -> float:
    """Returns the share of the uniform with which a sure answer gets (rows + 1) / (rows + 2).

    By the rule of succession, that is the most that so many right answers can show.
    """
    return num_outcomes / (num_outcomes - 1) / (rows + 2) if num_outcomes > 1 else 0.0


def find_calibration(fitted: Sequence[QuestionCalibration], question: Question) -> QuestionCalibration | None:
    """Returns the question's own calibration, under any spelling, order or subset of its menu."""
    match = nearest((own.asked for own in fitted), question)
    if not (match and match.is_same_question):
        return None
    return next(own for own in fitted if own.asked is match.trained)


def centre_levels(count: int) -> np.ndarray:
    return np.arange(count) - (count - 1) / 2


def measure_mean_levels(logits_NK: np.ndarray, levels_K: np.ndarray) -> np.ndarray:
    """Returns how far above the middle of its scale each row's mean level is."""
    p_NK = np.exp(logits_NK - logits_NK.max(1, keepdims=True))
    return np.asarray(p_NK @ levels_K / p_NK.sum(1))


def _pool_rising(values_NK: np.ndarray) -> np.ndarray:
    """Returns each row's isotonic regression, by the min-max formula, which is quick for so few levels."""
    levels = np.arange(values_NK.shape[1])
    lengths_KK = levels - levels[:, None] + 1
    is_span_KK = lengths_KK > 0
    means_NKK = (values_NK[:, None] * is_span_KK).cumsum(2) / np.maximum(lengths_KK, 1)
    lowest_NKK = np.minimum.accumulate(means_NKK[:, :, ::-1], 2)[:, :, ::-1]
    return np.asarray((lowest_NKK * is_span_KK).max(1))


def close_valleys(p_NK: np.ndarray) -> None:
    """Pools adjacent levels on each side of the top one until they fall from it. The top stays as it is."""
    steps = p_NK[:, 1:] - p_NK[:, :-1]
    rows = np.flatnonzero((np.logical_or.accumulate(steps < 0, 1) & (steps > 0)).any(1))
    if len(rows):
        own_NK = p_NK[rows]
        offsets_NK = np.arange(p_NK.shape[1]) - own_NK.argmax(1)[:, None]
        # Ones stand in for the top and the far side, and nothing is pooled with them.
        below_NK = _pool_rising(np.where(offsets_NK < 0, own_NK, 1))
        above_NK = _pool_rising(np.where(offsets_NK > 0, own_NK, 1)[:, ::-1])[:, ::-1]
        p_NK[rows] = np.minimum(np.minimum(below_NK, above_NK), own_NK.max(1, keepdims=True))


class Scaling:
    """A calibration, laid out for some questions as the model reads them."""

    def __init__(self, calibration: Calibration, questions: Sequence[Question]) -> None:
        self.calibration = calibration
        counts = [len(question.outcomes) for question in questions]
        self._counts_Q = np.array(counts)
        self._starts_Q = self._counts_Q.cumsum() - self._counts_Q
        biases_P = np.zeros(sum(counts))
        temperatures = []
        shares = []
        self._unimodal: list[slice] = []
        self._lines: list[tuple[slice, np.ndarray, float]] = []
        for question, count, start in zip(questions, counts, self._starts_Q, strict=True):
            own = find_calibration(calibration.by_question, question)
            pairs = pair_options(get_menu(own.asked.question), get_menu(question)) if own else {}
            if own and own.slope is not None:
                if len(pairs) == count == len(own.asked.question.outcomes):
                    levels_K = centre_levels(count)[[pairs[place] for place in range(count)]]
                    self._lines.append((slice(start, start + count), levels_K, own.slope))
                else:  # the places hold for no other levels
                    own = None
            temperatures.append(
                (own and own.temperature) or calibration.get_temperature(question.type, count)
            )
            rows = (own and own.rows) or calibration.rows
            shares.append(compute_uniform_share(rows, count) if rows else 0.0)
            if own and own.is_unimodal and count > 2:
                self._unimodal.append(slice(start, start + count))
            if own and own.biases:
                for asked, known in pairs.items():
                    biases_P[start + asked] = own.biases[known]
        self._biases_P = biases_P if biases_P.any() else None
        self._temperatures_P = np.array(temperatures).repeat(counts)
        self._shares_Q = np.array(shares) / TINY**_TIE_BREAK if any(shares) else None

    def apply(self, logits_NP: np.ndarray) -> np.ndarray:
        """Returns the probabilities, in the place of these float64 logits."""
        starts_Q, counts_Q = self._starts_Q, self._counts_Q
        for span, levels_K, slope in self._lines:
            logits_NP[:, span] = np.outer(measure_mean_levels(logits_NP[:, span], levels_K), slope * levels_K)
        if self._biases_P is not None:
            logits_NP += self._biases_P
        logits_NP -= np.maximum.reduceat(logits_NP, starts_Q, 1).repeat(counts_Q, 1)
        logits_NP /= self._temperatures_P
        p_NP = np.exp(logits_NP, out=logits_NP)
        totals_NQ = np.add.reduceat(p_NP, starts_Q, 1)
        if self._shares_Q is None:
            p_NP /= totals_NQ.repeat(counts_Q, 1)
            return p_NP
        # The first keeps what is too small to show beside the top's 1, and the second counts a tie.
        others_NQ = np.maximum(np.add.reduceat(p_NP * (p_NP < 1), starts_Q, 1), totals_NQ - 1.000001)
        shares_NQ = self._shares_Q * (others_NQ + TINY) ** _TIE_BREAK
        p_NP *= ((1 - shares_NQ) / totals_NQ).repeat(counts_Q, 1)
        p_NP += (shares_NQ / counts_Q).repeat(counts_Q, 1)
        for span in self._unimodal:
            close_valleys(p_NP[:, span])
        return p_NP
