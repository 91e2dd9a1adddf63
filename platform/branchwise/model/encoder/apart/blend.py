"""What a trained option's logit reads beside the last layer: earlier layers, words and columns.

Shapes: S states, R rows of the option table, K a question's rows, F hashed features, D the earlier layers'
widths together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.linear import LinearChange
from branchwise.model.words import NUM_FEATURES, WordWeights, count_affordable

_PREFIX = "blend."


@dataclass(frozen=True)
class Blend:
    """Fitted exactly, and never by gradient. Each question's weights are centred over its options."""

    layers_DR: Tensor
    hashes_F: Tensor
    weights_FR: Tensor

    @classmethod
    def empty(cls, num_rows: int) -> Self:
        return cls(torch.zeros(0, num_rows), torch.zeros(0, dtype=torch.long), torch.zeros(0, num_rows))

    @classmethod
    def load(cls, stored: Mapping[str, Tensor], num_rows: int) -> Self:
        if not any(name.startswith(_PREFIX) for name in stored):
            return cls.empty(num_rows)
        layers_DR, hashes_F, weights_FR = (
            stored.get(_PREFIX + name) for name in ("layers", "hashes", "weights")
        )
        if layers_DR is None or hashes_F is None or weights_FR is None:
            raise ValueError("its head lacks a part of the blend.")
        fits = weights_FR.shape == (len(hashes_F), num_rows) and layers_DR.shape[1:] == (num_rows,)
        if not (fits and ((hashes_F >= 0) & (hashes_F < NUM_FEATURES)).all()):
            raise ValueError("its blend does not fit its questions.")
        return cls(layers_DR.float(), hashes_F.long(), weights_FR.float())

    def stored(self) -> dict[str, Tensor]:
        parts = {"layers": self.layers_DR, "hashes": self.hashes_F.int(), "weights": self.weights_FR.half()}
        return {_PREFIX + name: part.contiguous() for name, part in parts.items()} if self else {}

    def __bool__(self) -> bool:
        return bool(len(self.layers_DR) or len(self.hashes_F))

    def keep_rows(self, rows: Sequence[int]) -> Self:
        return replace(
            self, layers_DR=self.layers_DR[:, list(rows)], weights_FR=self.weights_FR[:, list(rows)]
        )

    @cached_property
    def _words(self) -> WordWeights:
        return WordWeights(self.hashes_F.numpy(), self.weights_FR.contiguous().numpy())

    def logits(
        self, earlier_SD: Tensor, texts: Sequence[str], columns: Sequence[Mapping[str, float]]
    ) -> Tensor:
        """Returns (S, R). `earlier_SD` may have any width if no earlier layer has weights."""
        logits_SR = torch.from_numpy(self._words.weigh_states(texts, columns)).to(earlier_SD.device)
        if not len(self.layers_DR):
            return logits_SR
        return torch.addmm(logits_SR, earlier_SD, self.layers_DR.to(earlier_SD.device))

    def with_changes(self, changes: Sequence[tuple[list[int], LinearChange]]) -> Self:
        """Each change comes after its question's rows. Its vectors are the earlier layers' alone."""
        hashes = [self.hashes_F, *(change.hashes_F for _, change in changes)]
        hashes_F, indices = torch.cat(hashes).unique(return_inverse=True)
        own, *others = indices.split(list(map(len, hashes)))
        weights_FR = torch.zeros(len(hashes_F), self.weights_FR.shape[1]).index_copy(0, own, self.weights_FR)
        width = max(len(self.layers_DR), *(len(change.vectors_DK) for _, change in changes))
        layers_DR = F.pad(self.layers_DR, (0, 0, 0, width - len(self.layers_DR)))
        is_changed_R = torch.zeros(weights_FR.shape[1], dtype=torch.bool)
        for (rows, change), indices_F in zip(changes, others, strict=True):
            scale, layers_DK, weights_FK = change.scale, change.vectors_DK, change.weights_FK
            is_changed_R[rows] = True
            centred_FK = weights_FK - weights_FK.mean(1, keepdim=True)
            weights_FR[:, rows] = (scale * weights_FR[:, rows]).index_add(0, indices_F, centred_FK)
            layers_DR[:, rows] *= scale
            layers_DR[: len(layers_DK), rows] += layers_DK - layers_DK.mean(1, keepdim=True)
        weights_FR = weights_FR.half().float()  # as they are stored

        # Without this, every generation would be larger. A question that did not change keeps its answers.
        sizes_F = weights_FR.norm(dim=1)
        sizes_F[weights_FR[:, ~is_changed_R].any(1)] = torch.inf
        count = max(int(sizes_F.isinf().sum()), 3 * count_affordable(len(is_changed_R)) // 2)
        count = min(count, int((sizes_F > 0).sum()))
        kept = sizes_F.argsort(descending=True, stable=True)[:count].sort().values
        return type(self)(layers_DR if layers_DR.any() else layers_DR[:0], hashes_F[kept], weights_FR[kept])
