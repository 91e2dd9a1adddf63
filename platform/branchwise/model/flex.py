"""Tree attention on a GPU: compiled FlexAttention, with a block mask made from the tree's intervals.

Shapes: H query heads, G key heads, Q queries, S keys, D head width. Q and S are multiples of BLOCK.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from branchwise.model.attention import TreeAttention
from branchwise.model.pack import Pack

BLOCK = 128
# Each shape compiles once, and torch's own limit of 8 would fail the ninth.
RECOMPILE_LIMIT = 1024


def bucket(size: int) -> int:
    """The next of 128, 256, 384, 512, 768, 1024, 1536...: few shapes, and at most a third wasted."""
    step = max(BLOCK, 2 ** ((size - 1).bit_length() - 2))
    return int(max(1, -(-size // step)) * step)


@cache
def _compiled_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many key blocks are chosen, and their indices first."""
    counts = chosen.int()[None, None]
    return counts.sum(-1, dtype=torch.int32), counts.argsort(dim=-1, descending=True, stable=True).int()


def block_mask(pack: Pack, queries_Q: Tensor, window: int | None) -> BlockMask:
    """Compares each block of queries with each key's interval, so nothing is queries by keys in size.

    It never waits for the device, which lets a CUDA graph capture it.
    """
    first, end, positions = pack.first_query_S, pack.end_query_S, pack.positions_S
    positions_Q = pack.positions_T[queries_Q]
    oldest_Q = positions_Q - (window - 1) if window else torch.zeros_like(positions_Q)
    lowest, highest = queries_Q.view(-1, BLOCK).aminmax(dim=1, keepdim=True)
    oldest_for_any, oldest_for_all = oldest_Q.view(-1, BLOCK).aminmax(dim=1, keepdim=True)

    seen_by_some = (first <= highest) & (lowest < end) & (positions >= oldest_for_any)
    seen_by_all = (first <= lowest) & (highest < end) & (positions >= oldest_for_all)
    full = seen_by_all.unflatten(1, (-1, BLOCK)).all(-1)
    partial = seen_by_some.unflatten(1, (-1, BLOCK)).any(-1) & ~full

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        token = queries_Q[query]
        return (first[key] <= token) & (token < end[key]) & (positions[key] >= oldest_Q[query])

    return BlockMask.from_kv_blocks(
        *_listed(partial), *_listed(full), BLOCK, visible, compute_q_blocks=torch.is_grad_enabled()
    )


class FlexTreeAttention(TreeAttention):
    def __call__(
        self, query_1HQD: Tensor, key_1GSD: Tensor, value_1GSD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._plans:
            self._plans[window] = block_mask(self.pack, self.queries_Q, window)
        # On every call, because these settings belong to the calling thread.
        with torch._dynamo.config.patch(
            recompile_limit=RECOMPILE_LIMIT, accumulated_recompile_limit=RECOMPILE_LIMIT
        ):
            output: Tensor = _compiled_attention()(
                query_1HQD.contiguous(),
                key_1GSD.contiguous(),
                value_1GSD.contiguous(),
                block_mask=self._plans[window],
                scale=scale,
                enable_gqa=True,
            )
        return output.transpose(1, 2)
