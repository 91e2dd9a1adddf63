"""Resampling whole groups, since questions about one state or one customer are not independent.

Shapes: N questions, B resamples.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

RESAMPLES = 1000
MIN_RESAMPLES = 200
MAX_DRAWS = 20_000_000
Z_95 = 1.96
_DRAWS_AT_A_TIME = 2_000_000

Statistics = Callable[[Tensor], Mapping[str, Tensor]]
"""Maps how often each question was drawn (N, B) to values (B), which are NaN where they mean nothing."""


def intervals(statistics: Statistics, groups_N: np.ndarray, tail: float = 0.025) -> dict[str, list[float]]:
    """Returns percentile intervals, which leave out `tail` at each end. One group alone gives none."""
    names, owners_N = np.unique(groups_N, return_inverse=True)
    if len(names) < 2:
        return {}
    resamples = max(MIN_RESAMPLES, min(RESAMPLES, MAX_DRAWS // len(groups_N)))
    rng = np.random.default_rng(0)
    size = max(1, _DRAWS_AT_A_TIME // len(groups_N))
    parts = []
    for start in range(0, resamples, size):
        drawn = torch.from_numpy(rng.integers(len(names), size=(len(names), min(size, resamples - start))))
        ones = torch.ones(drawn.shape, dtype=torch.float64)
        times_drawn = torch.zeros_like(ones).scatter_add_(0, drawn, ones)
        parts.append(statistics(times_drawn[owners_N]))
    ends = torch.tensor([tail, 1 - tail], dtype=torch.float64)
    quantiles = {name: torch.cat([part[name] for part in parts]).nanquantile(ends) for name in parts[0]}
    return {name: bounds.tolist() for name, bounds in quantiles.items() if bounds.isfinite().all()}


def standard_error(values_N: np.ndarray, groups_N: np.ndarray) -> float:
    """Returns that of the values' mean if it is truly 0, with each group as one draw."""
    sums = np.bincount(np.unique(groups_N, return_inverse=True)[1], values_N)
    return float(np.linalg.norm(sums)) / len(values_N)


def highest_rate(events: float, trials: int) -> float:
    """Returns the top of a rate's 95% Wilson interval, which has a width even if nothing happened."""
    spread = Z_95 * math.sqrt(events * (1 - events / trials) + Z_95**2 / 4)
    return min(1.0, (events + Z_95**2 / 2 + spread) / (trials + Z_95**2))
