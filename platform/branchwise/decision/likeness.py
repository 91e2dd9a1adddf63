"""How like the known topics a state is.

Shapes: N states, P prototypes, E their width, D the width of the projection.
"""

import numpy as np

# So that a batch's distances stay in the processor's cache.
_STATES_AT_A_TIME = 128
_MIN_RIVAL_DISTANCE = 0.01


class Likeness:
    """The cosine to the nearest prototype, less a penalty where the labels tell topics apart.

    The penalty is measured in a projection that keeps what differs between labels. It is high for a state
    that is far from the nearest prototype, and hardly farther from one of another label.
    """

    def __init__(
        self, prototypes_PE: np.ndarray, labels_P: np.ndarray | None, projection_ED: np.ndarray | None
    ) -> None:
        self._projection_ED = projection_ED
        self._units_PE = prototypes_PE.astype(np.float32)
        if projection_ED is not None and labels_P is not None:
            projected_PD = self._units_PE @ projection_ED
            self._units_PE /= np.linalg.norm(self._units_PE, axis=1, keepdims=True)
            self._slopes_DP = np.ascontiguousarray(-2 * projected_PD.T)
            self._squares_P = np.square(projected_PD).sum(1)
            labels, self._slots_P = np.unique(labels_P, return_inverse=True)
            self._masks_LP = np.where(labels[:, None] == labels_P, np.float32("inf"), np.float32(0))

    def measure(self, vectors_NE: np.ndarray, limit: float = np.inf) -> np.ndarray:
        """Returns each state's likeness. One that is over `limit` may be given too low, but still over it."""
        if self._projection_ED is None:
            return self.measure_cosines(vectors_NE).astype(float)
        likeness_N = np.empty(len(vectors_NE))
        penalties_N = np.empty(len(vectors_NE))
        for start in range(0, len(vectors_NE), _STATES_AT_A_TIME):
            some = slice(start, start + _STATES_AT_A_TIME)
            nearest, penalties_N[some] = self.measure_penalties(vectors_NE[some])
            likeness_N[some] = np.einsum("ne,ne->n", vectors_NE[some], self._units_PE[nearest])
        likeness_N -= penalties_N
        # Most states pass by that one prototype. Only the others need the full product, which costs far more.
        if len(rows := np.flatnonzero(likeness_N < limit)):
            likeness_N[rows] = self.measure_cosines(vectors_NE[rows]) - penalties_N[rows]
        return likeness_N

    def measure_cosines(self, vectors_NE: np.ndarray) -> np.ndarray:
        return np.asarray((self._units_PE @ vectors_NE.T).max(0))

    def measure_penalties(self, vectors_NE: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nearest prototype in the projection, and the penalty."""
        projected_ND = vectors_NE @ self._projection_ED
        squares_N = np.einsum("nd,nd->n", projected_ND, projected_ND)
        # Squared distances, less each state's own square.
        distances_NP = projected_ND @ self._slopes_DP
        distances_NP += self._squares_P
        nearest_N = distances_NP.argmin(1)
        own_N = distances_NP[np.arange(len(nearest_N)), nearest_N] + squares_N
        distances_NP += self._masks_LP[self._slots_P[nearest_N]]
        rivals_N = distances_NP.min(1) + squares_N
        return nearest_N, own_N / np.sqrt(np.maximum(rivals_N, _MIN_RIVAL_DISTANCE))
