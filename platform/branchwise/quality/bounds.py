"""Learn-then-Test: finding a threshold whose failure rate is bounded on new cases, by exact binomial tests.

Shapes: T candidate thresholds, from the strictest to the loosest.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc

# In case the model's probabilities mislead, the tests also start afresh at these multiples of the way to the
# start that they suggest: earlier if they foresee a pass, and else later. Each such start holds this much of
# the risk, and hands it on if it passes.
_EARLIER_STARTS = (1 / 8, 1 / 2)
_LATER_STARTS = (3, 9)
_SHARE_OF_RISK = 0.1


def compute_p_values(failures: np.ndarray, cases: np.ndarray, allowed: float) -> np.ndarray:
    """Returns the chance of so few failures at the allowed rate. The counts need not be whole."""
    passes = cases - failures
    return np.where(passes > 0, betainc(np.maximum(passes, 1e-9), failures + 1, 1 - allowed), 1.0)


def count_allowed_failures(cases_T: np.ndarray, allowed: float, risk: float) -> np.ndarray:
    """Returns the most failures with which so many cases pass, or -1 if they are too few even with none."""
    low_T, high_T = np.full(len(cases_T), -1), cases_T
    while (high_T - low_T > 1).any():
        middle_T = (low_T + high_T + 1) // 2
        passes_T = compute_p_values(middle_T, cases_T, allowed) <= risk
        low_T, high_T = np.where(passes_T, middle_T, low_T), np.where(passes_T, high_T, middle_T)
    return low_T


class Candidates(NamedTuple):
    """Thresholds in the order in which they are tested, with how each does on the labelled rows."""

    thresholds_T: np.ndarray
    cases_T: np.ndarray
    failures_T: np.ndarray
    expected_T: np.ndarray
    """The failures that the model's own probabilities foresee. No label may have a part in them."""

    def plan_tests(self, allowed: float, risk: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the thresholds to test, by position, and the risk that each holds from the outset.

        One failed test ends a sequence, so most goes to where the probabilities make a pass likeliest.
        """
        risks_T = np.zeros(len(self.cases_T))
        most_T = count_allowed_failures(self.cases_T, allowed, risk)
        # In standard deviations of the failures.
        spare_T = (most_T + 0.5 - self.expected_T) / np.sqrt(self.expected_T + 1)
        chances_T = (1 - allowed) ** self.cases_T  # of no failure at all
        best = int(np.where(chances_T <= risk, spare_T, -np.inf).argmax())
        for multiple in _EARLIER_STARTS if spare_T[best] > 0 else _LATER_STARTS:
            start = int(multiple * best)
            if start < len(risks_T) and chances_T[start] <= _SHARE_OF_RISK * risk:
                risks_T[start] += _SHARE_OF_RISK * risk
        rest = risk - risks_T.sum()
        risks_T[best + (chances_T[best:] <= rest).argmax()] += rest
        # While a pass is likely, cases that allow no further failure only add a chance to stop early.
        is_skipped_T = (np.diff(most_T, prepend=-1) == 0) & (most_T < most_T[-1]) & (spare_T >= 0.5)
        tested = np.flatnonzero((risks_T > 0) | ((risks_T.cumsum() > 0) & ~is_skipped_T))
        return tested, risks_T[tested]

    def find_loosest(self, allowed: float, risk: float) -> int | None:
        """Returns the last that passes. The chance that it fails more often than allowed is within `risk`.

        This is the fallback procedure (Wiens, 2003): a test that passes hands its risk on to the next.
        """
        if not (len(self.cases_T) and (1 - allowed) ** self.cases_T.max() <= risk):
            return None
        p_T = compute_p_values(self.failures_T, self.cases_T, allowed)
        loosest, held = None, 0.0
        for index, given in zip(*self.plan_tests(allowed, risk), strict=True):
            held += given
            if held and p_T[index] <= held:
                loosest = int(index)
            else:
                held = 0.0
        return loosest

    def estimate_growth(self, allowed: float, risk: float, min_growth: float) -> float | None:
        """Returns how many times the rows it would take for one to pass at the same rates, if any would."""
        is_within_T = self.failures_T < allowed * self.cases_T
        # For each count of failures, the most cases.
        failures, last = np.unique(self.failures_T[is_within_T][::-1], return_index=True)
        cases = self.cases_T[is_within_T][::-1][last]
        growths = np.geomspace(min_growth, 1000, 400)
        passes = compute_p_values(np.outer(growths, failures), np.outer(growths, cases), allowed) <= risk
        return float(growths[passes.any(1).argmax()]) if passes.any() else None


def list_thresholds(scores_N: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows from the highest score down, how many reach each threshold, and the thresholds.

    Each lies midway between two scores, so that rounding moves no row across it.
    """
    order_N = np.argsort(-scores_N, kind="stable")
    ranked_N = scores_N[order_N]
    next_N = np.append(ranked_N[1:], ranked_N[-1:] * (1 - 1e-5))
    ends_T = np.flatnonzero(next_N < ranked_N)
    return order_N, ends_T + 1, (ranked_N + next_N)[ends_T] / 2


def bound_errors(scores_N: np.ndarray, is_wrong_N: np.ndarray) -> Candidates:
    """For the share that is wrong among the rows at or above a threshold. A score is a chance to be right."""
    order_N, cases_T, thresholds_T = list_thresholds(scores_N)
    totals = (values_N[order_N].cumsum()[cases_T - 1] for values_N in (is_wrong_N, 1 - scores_N))
    return Candidates(thresholds_T, cases_T, *totals)


def bound_misses(scores_N: np.ndarray, cases: int) -> Candidates:
    """For the share of `cases` under a threshold. Those that have no score are never missed."""
    thresholds_T, misses_T = np.unique(np.append(scores_N, 1.0), return_counts=True)
    misses_T = misses_T.cumsum() - misses_T
    # Here the misses never fall along the way, so the sequence starts at the first.
    return Candidates(thresholds_T * (1 - 1e-5), np.full(len(misses_T), cases), misses_T, misses_T)
