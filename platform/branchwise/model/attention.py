"""Tree attention: each token attends to its ancestors and, causally, to its own segment.

Queries go in blocks. In depth-first order a block can see only itself and the ancestors of its first
token, so those keys are gathered and all others are never touched. Each block is one ordinary attention
call with one softmax, which makes autograd's backward pass exact.

Shapes: H query heads, G key heads, T queries, S keys, D head width.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from branchwise.model.pack import Pack

TREE_ATTENTION = "branchwise_tree"
BLOCK_QUERIES = 192


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: slice | Tensor
    mask: Tensor | None
    """Additive, queries by keys. None where the block is a plain causal sequence."""


def _plain_run(pack: Pack, start: int) -> int:
    """How many tokens from `start` on are one path from its root."""
    positions = pack.positions_T[start:]
    if positions[0] != 0:
        return 0
    seen_by_next = pack.end_query_S[pack.num_past + start :] > torch.arange(len(positions)) + start + 1
    continues = (positions[1:] == positions[:-1] + 1) & seen_by_next[:-1]
    return 1 + int(continues.cumprod(0).sum())


def plan_blocks(pack: Pack, window: int | None, dtype: torch.dtype, device: torch.device) -> list[Block]:
    """A sliding `window` is measured in tree positions, as it would be on each path alone."""
    blocks, start, num_queries = [], 0, len(pack.tokens_T)
    while start < num_queries:
        run = min(_plain_run(pack, start), window or num_queries)
        if run >= BLOCK_QUERIES:
            own_keys = slice(pack.num_past + start, pack.num_past + start + run)
            blocks.append(Block(slice(start, start + run), own_keys, None))
            start += run
            continue
        stop = min(start + BLOCK_QUERIES, num_queries)
        queries, positions = torch.arange(start, stop)[:, None], pack.positions_T[start:stop, None]
        needed = (pack.first_query_S < stop) & (pack.end_query_S > start)
        if window:
            needed &= pack.positions_S > positions.min() - window
        keys = needed.nonzero()[:, 0]
        visible = (pack.first_query_S[keys] <= queries) & (queries < pack.end_query_S[keys])
        if window:
            visible &= positions - pack.positions_S[keys] < window
        mask = torch.where(visible.to(device), 0.0, -torch.inf).to(dtype)
        low, high = int(keys[0]), int(keys[-1]) + 1
        unbroken = high - low == len(keys)
        blocks.append(Block(slice(start, stop), slice(low, high) if unbroken else keys.to(device), mask))
        start = stop
    return blocks


class TreeAttention:
    """One pack's attention. The plan is made once and serves every layer."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._plans: dict[int | None, list[Block]] = {}

    def __call__(
        self, query_1HTD: Tensor, key_1GSD: Tensor, value_1GSD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Returns (1, T, H, D)."""
        if window not in self._plans:
            self._plans[window] = plan_blocks(self._pack, window, query_1HTD.dtype, query_1HTD.device)
        outputs = [
            F.scaled_dot_product_attention(
                query_1HTD[:, :, block.queries],
                key_1GSD[:, :, block.keys],
                value_1GSD[:, :, block.keys],
                attn_mask=block.mask,
                is_causal=block.mask is None,
                scale=scale,
                enable_gqa=True,
            ).transpose(1, 2)
            for block in self._plans[window]
        ]
        return torch.cat(outputs, dim=1)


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
