"""Tree attention on CPU, in blocks of queries.

In depth-first order a block can see only itself and the ancestors of its first token, so those keys are
gathered and all others are never touched. Each block is one ordinary attention call with one softmax,
which makes autograd's backward pass exact.

Shapes: H query heads, G key heads, Q queries, S keys, D head width.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.attention import TreeAttention
from branchwise.model.pack import Pack

BLOCK_QUERIES = 192


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: slice | Tensor
    mask: Tensor | None
    """Additive, queries by keys. None where the block is a plain causal sequence."""


def _stretches(pack: Pack, queries_Q: Tensor) -> Iterator[tuple[int, int]]:
    """A deep tree gets blocks of its own, so that no neighbour's queries pay for its keys."""
    roots = (pack.positions_S == 0) & (pack.end_query_S > pack.first_query_S)
    starts = pack.first_query_S[roots].sort().values
    deep_tokens = (pack.positions_T >= BLOCK_QUERIES).nonzero()[:, 0]
    deep_trees = (torch.searchsorted(starts, deep_tokens, right=True) - 1).unique()
    edges = F.pad(starts, (0, 1), value=len(pack.tokens_T))[torch.cat([deep_trees, deep_trees + 1])]
    cuts = sorted({0, len(queries_Q), *torch.searchsorted(queries_Q, edges).tolist()})
    return pairwise(cuts)


def _plain_run(pack: Pack, queries: Tensor) -> int:
    """How many of the leading queries are one unbroken path from its root."""
    steps = torch.arange(len(queries))
    continues = (pack.positions_T[queries] == steps) & (queries == queries[0] + steps)
    # Positions alone can mislead: the next token may hang under a cached segment of the same depth.
    continues[1:] &= pack.end_query_S[pack.num_past + queries[:-1]] > queries[1:]
    return int(continues.cumprod(0).sum())


def _masked_block(
    pack: Pack, queries_Q: Tensor, rows: slice, window: int | None, dtype: torch.dtype
) -> Block:
    queries = queries_Q[rows]
    positions = pack.positions_T[queries]
    needed = torch.searchsorted(queries, pack.end_query_S) > torch.searchsorted(queries, pack.first_query_S)
    if window:
        needed &= pack.positions_S > positions.min() - window
    keys = needed.nonzero()[:, 0]
    visible = (pack.first_query_S[keys] <= queries[:, None]) & (queries[:, None] < pack.end_query_S[keys])
    if window:
        visible &= pack.positions_S[keys] > positions[:, None] - window
    low, high = int(keys[0]), int(keys[-1]) + 1
    mask = torch.where(visible, 0.0, -torch.inf).to(dtype)
    return Block(rows, slice(low, high) if high - low == len(keys) else keys, mask)


def plan_blocks(pack: Pack, queries_Q: Tensor, window: int | None, dtype: torch.dtype) -> list[Block]:
    blocks = []
    for start, stop in _stretches(pack, queries_Q):
        run = min(_plain_run(pack, queries_Q[start:stop]), window or stop)
        if run >= BLOCK_QUERIES:
            first_key = pack.num_past + int(queries_Q[start])
            blocks.append(Block(slice(start, start + run), slice(first_key, first_key + run), None))
            start += run
        for row in range(start, stop, BLOCK_QUERIES):
            blocks.append(
                _masked_block(pack, queries_Q, slice(row, min(row + BLOCK_QUERIES, stop)), window, dtype)
            )
    return blocks


class BlockedTreeAttention(TreeAttention):
    def __call__(
        self, query_1HQD: Tensor, key_1GSD: Tensor, value_1GSD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._plans:
            self._plans[window] = plan_blocks(self.pack, self.queries_Q, window, query_1HQD.dtype)
        outputs = [
            F.scaled_dot_product_attention(
                query_1HQD[:, :, block.queries],
                key_1GSD[:, :, block.keys],
                value_1GSD[:, :, block.keys],
                attn_mask=block.mask,
                is_causal=block.mask is None,
                scale=scale,
                enable_gqa=True,
            ).transpose(1, 2)
            for block in self._plans[window]
        ]
        return torch.cat(outputs or [query_1HQD.transpose(1, 2)], dim=1)
