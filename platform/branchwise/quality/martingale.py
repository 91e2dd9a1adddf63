"""A test of a failure rate that stays valid however often it is read, and the audit that is built on it.

Shapes: M periods with cases, in order, A the failure rates that would break a promise.
"""

import math

import numpy as np
from pydantic import BaseModel

_TIMES_THE_ODDS_A = np.geomspace(1.2, 1000, 16)
CASES_A_PERIOD = 10
MAX_PERIODS = 2000
USUAL_SHARE = 0.02
# After a difference, more requests are audited for a while, so that a real change shows within hundreds.
WARY_SHARE = 0.25
WARY_CASES = 25


def measure_evidence(
    periods_M: np.ndarray, passes_M: np.ndarray, failures_M: np.ndarray, allowed: float
) -> float:
    """Returns the log of a test martingale. If the promise holds, it ever passes -log(r) with a chance of r.

    It averages likelihood ratios over higher failure rates, and over the period in which one may have begun,
    so that a long good record cannot hide a change. The order of a period's cases has no part in it.
    """
    odds_A = allowed / (1 - allowed) * _TIMES_THE_ODDS_A
    rates_A = odds_A / (1 + odds_A)
    steps_MA = np.outer(failures_M, np.log(rates_A / allowed))
    steps_MA += np.outer(passes_M, np.log((1 - rates_A) / (1 - allowed)))
    weights_M = np.diff(1 - 0.5 / np.log(math.e + periods_M), prepend=0)
    terms_MA = steps_MA[::-1].cumsum(0)[::-1] + np.log(weights_M / len(rates_A))[:, None]
    return float(np.logaddexp.reduce(terms_MA, None))


class Audit(BaseModel):
    """A student's answers to one question beside its teacher's, on requests that were drawn at random."""

    checked: int = 0
    differed: int = 0
    recent: list[int] = []
    """The numbers, from 0, of the recent cases that differed."""

    def add(self, differs: bool) -> None:
        if differs:
            oldest = self.checked - MAX_PERIODS * CASES_A_PERIOD
            self.recent = [*(number for number in self.recent if number > oldest), self.checked]
        self.checked += 1
        self.differed += differs

    def choose_share(self, allowed: float) -> float:
        """Returns the share of requests to audit next. It depends only on the past, so they stay random."""
        if not self.recent or self.checked - self.recent[-1] > min(WARY_CASES, 0.5 / allowed):
            return USUAL_SHARE
        return WARY_SHARE

    def is_broken(self, allowed: float, confidence: float) -> bool:
        """Whether it shows that more than the allowed share differs."""
        if not self.recent:
            return False
        periods_M = np.arange((self.checked - 1) // CASES_A_PERIOD + 1)[-MAX_PERIODS:]
        periods = np.array(self.recent) // CASES_A_PERIOD - periods_M[0]
        failures_M = np.bincount(periods[periods >= 0], minlength=len(periods_M))
        cases_M = np.minimum(self.checked - periods_M * CASES_A_PERIOD, CASES_A_PERIOD)
        evidence = measure_evidence(periods_M, cases_M - failures_M, failures_M, allowed)
        return evidence >= -math.log(1 - confidence)
