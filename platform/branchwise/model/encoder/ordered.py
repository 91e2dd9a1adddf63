"""A pack for int8 models, in which each token sums its own sequence's keys in order.

Shapes: T tokens, L the longest sequence, H heads, D head width, E = H * D.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from branchwise.model.encoder.attention import SequencePack
from branchwise.model.int8.attention import NO_BIAS, NO_WINDOW, attend
from branchwise.model.tokenizer import Tokens


class OrderedPack(SequencePack):
    """A pack whose attention rounds the same whatever else it holds. It has no backward pass."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        super().__init__(sequences, device)
        owners_T = self.owners_T.numpy()
        positions_T = self.positions_T.numpy()
        ends = np.append(self.starts[1:], len(owners_T))
        self._layout = (
            np.arange(len(owners_T)),
            positions_T,
            self.starts[owners_T],
            ends[owners_T],
            positions_T,
        )

    def attend(
        self, projected_T3HD: Tensor, bias_1HLL: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        queries_THD, keys_THD, values_THD = projected_T3HD.numpy().swapaxes(0, 1)
        scale = queries_THD.shape[-1] ** -0.5
        window = NO_WINDOW if reach is None else reach + 1
        bias_HLL = NO_BIAS if bias_1HLL is None else bias_1HLL.numpy()[0]
        mixed_THD = attend(queries_THD, keys_THD, values_THD, *self._layout, scale, window, bias_HLL)
        return torch.from_numpy(mixed_THD.reshape(len(mixed_THD), -1))
