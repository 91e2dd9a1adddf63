"""Whether live counts differ from a profile's by more than chance, and by enough to matter."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

DRAWS = 4000
# Low, since a report makes several comparisons for each period of each question.
CHANCE = 0.001
MIN_SHIFT = 0.05


def has_drifted(usual: Sequence[int], live: Sequence[int]) -> bool:
    """A permutation test on the share that would have to move to make the two alike."""
    usual_K = np.array(usual)
    live_K = np.array(live)
    if not (usual_K.sum() and live_K.sum()):
        return False

    def distance(drawn: np.ndarray) -> np.ndarray:
        return np.abs(drawn / usual_K.sum() - (usual_K + live_K - drawn) / live_K.sum()).sum(-1) / 2

    rng = np.random.default_rng(0)
    shuffled = distance(rng.multivariate_hypergeometric(usual_K + live_K, usual_K.sum(), DRAWS))
    observed = distance(usual_K)
    chance = (shuffled >= observed - 1e-12).mean()
    return bool(chance <= CHANCE and observed - shuffled.mean() >= MIN_SHIFT)


def answers_have_drifted(usual: Mapping[str, int], live: Counter[str]) -> bool:
    names = sorted({*usual, *live})
    return has_drifted([usual.get(name, 0) for name in names], [live[name] for name in names])


def share_has_risen(usual: float, of_usual: int, live: float, of_live: int) -> bool:
    def counts(share: float, total: int) -> list[int]:
        return [round(share * total), total - round(share * total)]

    return live > usual and has_drifted(counts(usual, of_usual), counts(live, of_live))
