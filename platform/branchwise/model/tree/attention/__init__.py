"""Tree attention: each token attends to its ancestors and, causally, to its own segment.

`blocked` implements it for CPUs, `ordered` for int8 and `flex` for GPUs. This module is their interface, and
the hook that puts one under a stock transformers backbone.

Shapes: H query heads, G key heads, Q queries, S keys, D head width.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from branchwise.model.tree.pack import Pack

TREE_ATTENTION = "branchwise_tree"


class TreeAttention(ABC):
    """One pack's attention. Its plan is made once for each window, and serves every layer."""

    def __init__(self, pack: Pack, queries_Q: Tensor | None = None) -> None:
        """`queries_Q` picks the tokens that ask; by default all do."""
        self.pack = pack
        every_token = torch.arange(len(pack.tokens_T), device=pack.tokens_T.device)
        self.queries_Q = every_token if queries_Q is None else queries_Q
        self._plans: dict[int | None, Any] = {}

    @abstractmethod
    def __call__(
        self, query_1HQD: Tensor, key_1GSD: Tensor, value_1GSD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Returns (1, Q, H, D). A sliding `window` is measured in tree positions, as on each path alone."""


def _transformers_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: TreeAttention,
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    # `tree` is required: transformers builds no mask for this function, so without it nothing is causal.
    return tree(query, key, value, scaling, sliding_window), None


AttentionInterface.register(TREE_ATTENTION, _transformers_attention)
