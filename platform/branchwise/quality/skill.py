"""Whether one question's probabilities are worth having, with sampling error allowed for.

Shapes: N cases, K outcomes in sorted order, B confidence bins.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from branchwise.formats.manifest import Calibration
from branchwise.quality.bootstrap import standard_error
from branchwise.quality.metrics import confidence_bins
from branchwise.quality.predictions import Prediction, group_by

# A menu with fewer cases has no frequencies to speak of, so its options count as equally likely.
MIN_CASES = 10


@dataclass(frozen=True)
class Skill:
    """How much better a question's probabilities are than its answers' frequencies in the same cases."""

    loss: float
    frequencies_loss: float
    evidence: float
    """By how many standard errors the probabilities move with the labels. It tests the ranking, which a few
    cases of a rare answer can prove where the gain in log loss would drown in noise."""

    @property
    def share(self) -> float:
        """The share of the frequencies' log loss that the model removes."""
        return 1 - self.loss / max(self.frequencies_loss, 1e-12)

    @classmethod
    def measure(cls, predictions: Sequence[Prediction], calibration: Calibration) -> Self:
        parts = []
        groups = []
        for alike in group_by(predictions, lambda each: frozenset(each.question.outcomes)):
            orders_NK = np.argsort([each.question.outcomes for each in alike], 1)
            targets_NK, log_p_NK = (
                np.take_along_axis(np.array(rows), orders_NK, 1)
                for rows in (
                    [each.question.distribution() for each in alike],
                    [each.log_probabilities(calibration) for each in alike],
                )
            )
            frequencies_K = np.full(orders_NK.shape[1], 1 / orders_NK.shape[1])
            centred_NK = log_p_NK
            if len(alike) >= MIN_CASES:
                frequencies_K, centred_NK = targets_NK.mean(0), log_p_NK - log_p_NK.mean(0)
            terms = (
                -targets_NK * log_p_NK,
                -targets_NK * np.log(frequencies_K.clip(1e-12)),
                (targets_NK - frequencies_K) * centred_NK,
            )
            parts.append(np.sum(terms, 2))
            groups += [each.group for each in alike]
        losses_N, frequencies_N, covariances_N = np.concatenate(parts, 1)
        error = max(standard_error(covariances_N, np.array(groups)), 1e-9)
        return cls(losses_N.mean(), frequencies_N.mean(), covariances_N.mean() / error)


def bound_calibration_error(table: np.ndarray, standard_errors: float) -> tuple[float, float]:
    """Returns the calibration error of a table from `metrics.tabulate`, and the least that it may truly be.

    Noise adds to every bin's gap, so the most that it plausibly adds is taken off. The gap over all the cases
    is a bound too, and the tighter one for a model that is too sure everywhere.
    """
    gaps_N = table["chance_right"] - table["top"]
    variances_N = table["top"] * (1 - table["top"])

    def find_error(is_in_N: np.ndarray) -> float:
        # A lucky run without errors has little spread, so that of the stated probabilities is the floor.
        stated = math.sqrt(variances_N[is_in_N].sum()) / len(table)
        return max(stated, standard_error(gaps_N * is_in_N, table["group"]))

    bins_N = confidence_bins(table["top"])
    is_in_BN = bins_N == np.unique(bins_N)[:, None]
    measured = np.abs(is_in_BN @ gaps_N).sum() / len(table)
    errors_B = np.array(list(map(find_error, is_in_BN)))
    # The mean and the spread of a sum of half-normal variables.
    noise = math.sqrt(2 / math.pi) * errors_B.sum()
    noise += standard_errors * math.sqrt(1 - 2 / math.pi) * np.linalg.norm(errors_B)
    overall = abs(gaps_N.mean()) - standard_errors * find_error(is_in_BN.any(0))
    return float(measured), float(max(0, measured - noise, overall))
