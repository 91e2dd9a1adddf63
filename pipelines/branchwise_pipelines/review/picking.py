"""Which unlabelled states would teach a model most: those it is unsure of, spread over all their kinds.

Shapes: N states, E their vectors' width.
"""

import numpy as np

# The states to choose among, for each one that is chosen.
CANDIDATES = 5
# Two states with this cosine say the same in nearly the same words.
NEAR_DUPLICATE = 0.95
_AT_A_TIME = 1024


def margin(log_probabilities: np.ndarray) -> float:
    """Returns the lead of the top answer over the next."""
    second, first = np.exp(np.sort([-np.inf, *log_probabilities])[-2:])
    return float(first - second)


def _unlike_each_other(
    vectors_NE: np.ndarray, in_order: np.ndarray, known: np.ndarray, max_rows: int
) -> np.ndarray:
    """Returns the first of those states, without any that is nearly a known one or an earlier one."""
    kept: list[int] = []
    for start in range(0, len(in_order), _AT_A_TIME):
        rows = in_order[start : start + _AT_A_TIME]
        earlier = np.concatenate([known, vectors_NE[kept]])
        is_repeat = (vectors_NE[rows] @ earlier.T >= NEAR_DUPLICATE).any(1)
        are_alike = vectors_NE[rows] @ vectors_NE[rows].T >= NEAR_DUPLICATE
        for index, row in enumerate(rows.tolist()):
            if not is_repeat[index]:
                kept.append(row)
                is_repeat |= are_alike[index]
            if len(kept) == max_rows:
                return np.array(kept, int)
    return np.array(kept, int)


def most_instructive(
    vectors_NE: np.ndarray, margins_N: np.ndarray, known: np.ndarray, count: int, has_learned: bool, seed: int
) -> list[int]:
    """Returns up to `count` states, the least sure first. `known` are the vectors of the labelled ones.

    Until a model has learned something, its doubts say little, and so the states are typical ones.
    """
    from sklearn.cluster import KMeans

    if not (count and len(vectors_NE)):
        return []
    max_candidates = CANDIDATES * count if has_learned else len(vectors_NE)
    candidates = _unlike_each_other(vectors_NE, np.argsort(margins_N, kind="stable"), known, max_candidates)
    if len(candidates) > count:
        clusters = KMeans(count, n_init=1, max_iter=20, random_state=seed)
        distances = clusters.fit_transform(vectors_NE[candidates])
        distances[clusters.labels_[:, None] != np.arange(count)] = np.inf
        candidates = candidates[np.unique(distances.argmin(0))]
    return list(candidates.tolist())
