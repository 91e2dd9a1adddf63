"""Tree attention for int8 models, in which each query sums its keys in the order of its own path.

Shapes: H query heads, G key heads, Q queries, S keys, D head width.
"""

import torch
from torch import Tensor

from branchwise.model.int8.attention import NO_BIAS, NO_WINDOW, attend
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.pack import Pack


class OrderedTreeAttention(TreeAttention):
    """Tree attention whose rounding does not depend on the pack. It has no backward pass."""

    def __init__(self, pack: Pack, queries_Q: Tensor | None = None) -> None:
        super().__init__(pack, queries_Q)
        of_queries = (self.queries_Q, pack.positions_T[self.queries_Q])
        of_keys = (pack.first_query_S, pack.end_query_S, pack.positions_S)
        self._layout = [tensor.numpy() for tensor in (*of_queries, *of_keys)]

    def __call__(
        self, query_1HQD: Tensor, key_1GSD: Tensor, value_1GSD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        by_token = (heads.numpy()[0].swapaxes(0, 1) for heads in (query_1HQD, key_1GSD, value_1GSD))
        output_QHD = attend(*by_token, *self._layout, scale, window or NO_WINDOW, NO_BIAS)
        return torch.from_numpy(output_QHD[None])
