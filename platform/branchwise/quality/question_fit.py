"""One question's temperature and biases: the likeliest, under priors that favour the shared one and none.

Shapes: N labelled answers, K outcomes, D free parameters of the biases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from branchwise.decision.scaling import centre_levels, compute_uniform_share, measure_mean_levels

MIN_TEMPERATURE = 0.25
MAX_TEMPERATURE = 8.0
MIN_GROUPS = 25
# The prior on the log of a temperature over the shared one is Student's t, with 3 degrees of freedom. Near
# the shared one it weighs about as much as 50 labels, and it gives way to a question that is far off.
_PRIOR_WIDTH = 0.5
# The biases' prior is normal, with whichever of these standard deviations explains the labels best.
_BIAS_SCALES = (0.125, 0.25, 0.5, 1.0, 2.0)
# The log of the Bayes factor from which the labels support biases. Noise reaches it once in a hundred fits.
MIN_EVIDENCE = 2.0
MIN_UNIMODAL_SHARE = 0.95
# The nats that placing a Score's levels must gain, which is more than its three numbers gain by chance.
MIN_PLACING_GAIN = 2.0


def is_polarised(counts_K: np.ndarray) -> bool:
    """Whether a level is under half as common as the commonest on each side of it, and clearly rarer."""
    sides_K = np.minimum(np.maximum.accumulate(counts_K), np.maximum.accumulate(counts_K[::-1])[::-1])
    return bool(((2 * counts_K < sides_K) & (sides_K - counts_K > 2 * np.sqrt(sides_K + counts_K))).any())


@dataclass(frozen=True)
class QuestionFit:
    """A question's labelled answers. An outcome that a row did not offer has a logit of minus infinity."""

    logits_NK: np.ndarray
    targets_NK: np.ndarray
    groups_N: np.ndarray
    rows: int
    """How many rows bound its probabilities."""
    shared: float
    """The temperature that it is drawn towards."""

    def solve(self, num_biases: int, is_ordinal: bool) -> tuple[float, list[float]]:
        """Returns the temperature, and the biases of the first outcomes' logits if the labels support any."""
        width = self.logits_NK.shape[1]
        temperature, _ = self._minimise(np.zeros((width, 0)))
        if num_biases < 2 or len(np.unique(self.groups_N)) < MIN_GROUPS:
            return temperature, []
        ridge = self._choose_ridge(temperature, num_biases)
        if ridge is None:
            return temperature, []
        basis_KD = np.eye(width, num_biases)
        num_bends = 0
        if is_ordinal and self._is_unimodal(num_biases):
            # A line, bent down at each level: added to concave logits, it leaves them one peak.
            levels = np.arange(num_biases)
            bends = -np.maximum(levels[:, None] - levels[1:-1], 0)
            basis_KD = basis_KD @ np.column_stack([np.ones(num_biases), levels, bends])
            num_bends = num_biases - 2
        temperature, biases_K = self._minimise(basis_KD, ridge, num_bends)
        return temperature, (temperature * biases_K[:num_biases]).tolist()

    def place_levels(self, temperature: float, biases: Sequence[float]) -> tuple[float, list[float]] | None:
        """Returns a Score's slope and biases, if they explain the labels clearly better than that fit does.

        A model may know the order of states well, and still misplace the levels among them.
        """
        from scipy.optimize import minimize

        levels_K = centre_levels(self.logits_NK.shape[1])
        means_N = measure_mean_levels(self.logits_NK, levels_K)
        centre, spread = means_N.mean(), means_N.std()
        if len(np.unique(self.groups_N)) < MIN_GROUPS or spread < 1e-6:
            return None
        terms = np.outer((means_N - centre) / spread, levels_K), levels_K, -(levels_K**2)
        terms_NKD = np.stack(np.broadcast_arrays(*terms), 2)

        def measure(weights_D: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient_NK, _ = self._score(terms_NKD @ weights_D)
            return loss + weights_D @ weights_D / 2, np.tensordot(gradient_NK, terms_NKD) + weights_D

        best = minimize(
            measure, np.zeros(3), jac=True, method="L-BFGS-B", bounds=[(0, None), (None, None), (0, None)]
        )
        otherwise, _, _ = self._score((self.logits_NK + (biases or 0)) / temperature)
        if otherwise - self._score(terms_NKD @ best.x)[0] < MIN_PLACING_GAIN:
            return None
        rise, shift, bend = best.x
        return rise / spread, ((shift - rise * centre / spread) * levels_K - bend * levels_K**2).tolist()

    def _is_unimodal(self, num_levels: int) -> bool:
        steps = np.diff(np.nan_to_num(self.logits_NK[:, :num_levels], neginf=-1e9))
        has_valley_N = (np.logical_or.accumulate(steps < 0, 1) & (steps > 0)).any(1)
        return bool(1 - has_valley_N.mean() >= MIN_UNIMODAL_SHARE)

    def _score(self, scaled_NK: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Returns the loss of the bounded probabilities, its gradient, and the softmax."""
        p_NK = np.exp(scaled_NK - scaled_NK.max(1, keepdims=True))
        p_NK /= p_NK.sum(1, keepdims=True)
        width = max(2, p_NK.shape[1])
        share = compute_uniform_share(self.rows, width)
        bounded_NK = p_NK + share / (1 - share) / width
        explained_NK = self.targets_NK * p_NK / bounded_NK
        loss = -float((self.targets_NK * np.log(bounded_NK)).sum())
        return loss, p_NK * explained_NK.sum(1, keepdims=True) - explained_NK, p_NK

    def _minimise(
        self, basis_KD: np.ndarray, ridge: float = 0.0, num_bends: int = 0
    ) -> tuple[float, np.ndarray]:
        """The biases are a sum of the basis's columns, in which the last `num_bends` are never negative."""
        from scipy.optimize import minimize

        finite_NK = np.nan_to_num(self.logits_NK, neginf=0.0)
        centre = math.log(self.shared)

        def measure(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            inverse = math.exp(-parameters[0])
            biases_K = basis_KD @ parameters[1:]
            loss, gradient_NK, _ = self._score(inverse * self.logits_NK + biases_K)
            shift = parameters[0] - centre
            loss += 2 * math.log1p((shift / _PRIOR_WIDTH) ** 2) + ridge / 2 * biases_K @ biases_K
            slope = 4 * shift / (_PRIOR_WIDTH**2 + shift**2) - inverse * (gradient_NK * finite_NK).sum()
            return loss, np.append(slope, (gradient_NK.sum(0) + ridge * biases_K) @ basis_KD)

        num_free = basis_KD.shape[1] - num_bends
        bounds = [np.log([MIN_TEMPERATURE, MAX_TEMPERATURE]), *[(None, None)] * num_free]
        bounds += [(0, None)] * num_bends
        start = np.append(centre, np.zeros(basis_KD.shape[1]))
        best = minimize(measure, start, jac=True, method="L-BFGS-B", bounds=bounds).x
        return min(MAX_TEMPERATURE, math.exp(best[0])), basis_KD @ best[1:]

    def _choose_ridge(self, temperature: float, num_biases: int) -> float | None:
        """Returns the biases' penalty of most evidence, by Laplace's approximation. None if it is weak."""
        _, gradient_NK, p_NK = self._score(self.logits_NK / temperature)
        centred_NK = np.nan_to_num(self.logits_NK, neginf=0.0) / temperature
        centred_NK -= (p_NK * centred_NK).sum(1, keepdims=True)
        coupling_K = (p_NK * centred_NK).sum(0)
        # What a change of temperature would do as well is no information on the biases.
        explained_KK = np.outer(coupling_K, coupling_K) / ((p_NK * centred_NK**2).sum() + 4 / _PRIOR_WIDTH**2)
        information_KK = np.diag(p_NK.sum(0)) - p_NK.T @ p_NK - explained_KK

        # Rows of one group err together, and then count as fewer.
        _, slots_N = np.unique(self.groups_N, return_inverse=True)
        by_group = np.zeros((slots_N.max() + 1, gradient_NK.shape[1]))
        np.add.at(by_group, slots_N, gradient_NK)
        design_effect = max(1.0, np.square(by_group).sum() / (np.square(gradient_NK).sum() or 1.0))

        curvatures, directions = np.linalg.eigh(information_KK[:num_biases, :num_biases] / design_effect)
        slopes = gradient_NK.sum(0)[:num_biases] @ directions / design_effect
        ridges = 1 / np.square(_BIAS_SCALES)[:, None]
        evidence = (slopes**2 / (curvatures + ridges) - np.log1p(curvatures / ridges)).sum(1) / 2
        return float(ridges[evidence.argmax(), 0] * design_effect) if evidence.max() > MIN_EVIDENCE else None
