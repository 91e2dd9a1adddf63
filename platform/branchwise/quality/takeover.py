"""How far a student may take a question over, by rows that were drawn at random from the traffic.

A student answers where its top answer leads the next by enough. Each bound is on a share of all the rows.

Shapes: N rows, T candidate thresholds, from the strictest, B bets.
"""

from typing import NamedTuple

import numpy as np

from branchwise.quality.bounds import count_allowed_failures, list_thresholds

# The risk of the attempts falls as one over their number squared, from a fifth for the first.
_FIRST_ATTEMPTS = 4
SHARES_TRIED = 10
_BETS_B = np.geomspace(0.05, 0.95, 8)


class Proven(NamedTuple):
    """A threshold, and what it does on the rows."""

    min_lead: float
    share: float
    failures: int
    gains: int = 0


def allot_risk(confidence: float, attempt: int) -> float:
    """Returns the risk of an attempt, counted from 1. Those of all attempts add up to 1 - `confidence`."""
    return (1 - confidence) * _FIRST_ATTEMPTS / (attempt + _FIRST_ATTEMPTS - 1) / (attempt + _FIRST_ATTEMPTS)


def bound_differences(
    leads_N: np.ndarray, differs_N: np.ndarray, allowed: float, risk: float
) -> Proven | None:
    """Returns the loosest threshold under which at most that share differs. A lead of 0 is never answered.

    The differences only grow as the threshold falls, so one exact binomial test covers all thresholds.
    """
    (most,) = count_allowed_failures(np.array([len(leads_N)]), allowed, risk)
    order_N, answered_T, thresholds_T = list_thresholds(leads_N)
    failures_T = differs_N[order_N].cumsum()[answered_T - 1]
    passing = np.flatnonzero((failures_T <= most) & (thresholds_T > 0))
    if not len(passing):
        return None
    last = passing[-1]
    return Proven(float(thresholds_T[last]), float(answered_T[last] / len(leads_N)), int(failures_T[last]))


def bound_loss(leads_N: np.ndarray, losses_N: np.ndarray, allowed: float, risk: float) -> Proven | None:
    """Returns the loosest threshold that loses at most that much accuracy beside the teacher alone.

    A loss is 1 where only the teacher is right, and -1 where only the student is. Gains may lie anywhere, so
    a few thresholds are each tested, by betting against the allowed loss (Waudby-Smith and Ramdas, 2024).
    """
    order_N, answered_T, thresholds_T = list_thresholds(leads_N)
    usable = np.flatnonzero(thresholds_T > 0)
    for index in reversed([part[-1] for part in np.array_split(usable, SHARES_TRIED) if len(part)]):
        taken = losses_N[order_N[: answered_T[index]]]
        failures, gains = int((taken > 0).sum()), int((taken < 0).sum())
        counts = {1: failures, -1: gains, 0: len(leads_N) - failures - gains}
        wealth_B = sum(count * np.log1p(_BETS_B * (allowed - loss)) for loss, count in counts.items())
        if np.logaddexp.reduce(wealth_B) - np.log(len(_BETS_B)) >= np.log(SHARES_TRIED / risk):
            return Proven(float(thresholds_T[index]), len(taken) / len(leads_N), failures, gains)
    return None
