"""States' vectors and hashed features as a regression's inputs, scaled so that one penalty suits them all.

Shapes: N rows, D inputs, whose last is the bias, K outcomes, X any number of columns.
"""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from branchwise.model.linear import LinearChange
from branchwise.model.words import NUM_FEATURES, Features


class DenseInputs:
    """Vectors, centred and scaled to a mean square length of 1 over the rows that train."""

    def __init__(self, vectors: Tensor, is_training_N: Tensor) -> None:
        self._centre = vectors[is_training_N].mean(0)
        self._inputs_ND = F.pad(vectors - self._centre, (0, 1))
        self._spread = float(
            self._inputs_ND.norm(dim=1)[is_training_N].square().mean().sqrt().clamp(min=0.01)
        )
        self._inputs_ND /= self._spread
        self._inputs_ND[:, -1] = 1
        self.width = self._inputs_ND.shape[1]

    def multiply(self, weights_DX: Tensor) -> Tensor:
        return self._inputs_ND @ weights_DX

    def multiply_transposed(self, gradients_NX: Tensor) -> Tensor:
        return (gradients_NX.T @ self._inputs_ND).T.contiguous()

    def as_change(self, weights_DK: Tensor, scale: float = 0.0) -> LinearChange:
        """Returns the same logits as a function of the raw vectors."""
        raw = weights_DK[:-1] / self._spread
        return LinearChange.of_bias(weights_DK[-1] - self._centre @ raw, scale)._replace(vectors_DK=raw)


def as_matrix(features: Iterable[Features], num_rows: int) -> sparse.csr_array:
    """Returns a row for each state, with a column for every hash."""
    rows, hashes, values = map(np.concatenate, zip(*features, strict=True))
    return sparse.csr_array(
        (values, (rows.astype(np.int32), hashes.astype(np.int32))), (num_rows, NUM_FEATURES)
    )


def _multiply(matrix: sparse.csr_array, dense: Tensor) -> Tensor:
    """Several times as fast as SciPy's product, and on every core."""
    indices, offsets, values = map(torch.from_numpy, (matrix.indices, matrix.indptr, matrix.data))
    return F.embedding_bag(
        indices, dense, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )


class SparseInputs:
    """Some of the hashed features, each with a scale."""

    def __init__(self, matrix: sparse.csr_array, hashes: np.ndarray, scales: np.ndarray) -> None:
        """`matrix` has a column for each of those hashes."""
        self._hashes = hashes
        self._scales = scales.astype(np.float32)
        bias = np.ones((matrix.shape[0], 1), np.float32)
        self._matrix = sparse.hstack([matrix * self._scales, sparse.csr_array(bias)], format="csr")
        self._transposed = self._matrix.T.tocsr()
        self.width = len(hashes) + 1

    @staticmethod
    def commonest(
        matrix: sparse.csr_array, is_training: np.ndarray, limit: int, min_rows: int = 1
    ) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
        """Returns the columns that most training rows have, with their hashes and how many rows that is."""
        hashes, counts = np.unique(matrix[is_training].indices, return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[: min(limit, (counts >= min_rows).sum())])
        return matrix[:, hashes[kept]], hashes[kept], counts[kept]

    @classmethod
    def normalised(
        cls, matrix: sparse.csr_array, is_training: np.ndarray, limit: int, by_rarity: bool, min_rows: int = 1
    ) -> Self:
        """Scales the rows to a mean square length of 1. `by_rarity` first weighs features as TF-IDF does."""
        matrix, hashes, counts = cls.commonest(matrix, is_training, limit, min_rows)
        scales = 1 + by_rarity * np.log((1 + is_training.sum()) / (1 + counts))
        mean_square = (matrix[is_training].power(2) @ scales**2).mean()
        return cls(matrix, hashes, scales / np.sqrt(max(mean_square, 1e-6)))

    def keep(self, columns: Sequence[int]) -> Self:
        """Returns it with only those of its features."""
        return type(self)(
            self._matrix[:, columns] / self._scales[columns], self._hashes[columns], self._scales[columns]
        )

    def multiply(self, weights_DX: Tensor) -> Tensor:
        return _multiply(self._matrix, weights_DX)

    def multiply_transposed(self, gradients_NX: Tensor) -> Tensor:
        return _multiply(self._transposed, gradients_NX)

    def as_change(self, weights_DK: Tensor, scale: float = 0.0) -> LinearChange:
        """Returns the same logits as a function of the raw features."""
        raw = weights_DK[:-1] * torch.from_numpy(self._scales)[:, None]
        is_used = raw.any(1)
        hashes_F = torch.from_numpy(self._hashes).long()[is_used]
        return LinearChange.of_bias(weights_DK[-1], scale)._replace(
            hashes_F=hashes_F, weights_FK=raw[is_used]
        )
