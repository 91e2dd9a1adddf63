"""Tree attention on CPU, in blocks of queries.

In depth-first order a block can see only itself and the ancestors of its first token, so those keys are
gathered and all others are never touched. In training each block is one ordinary attention call, which
makes autograd's backward pass exact. In inference all the branches of a long state attend to it in one
unmasked call, and the two softmaxes are joined by their log-sum-exps, which carry no gradient.

Shapes: H query heads, G key heads, Q queries, S keys, D head width.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.pack import Pack

BLOCK_QUERIES = 96
# From this many tokens, a run of ancestors is worth a call or a block boundary of its own.
LONG_RUN = 192
# The causal kernel skips masked keys 512 at a time, so on shorter runs masked blocks are faster.
CAUSAL_RUN = 768

# What scaled_dot_product_attention calls on CPU. It also returns the log-sum-exp.
_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@dataclass(frozen=True)
class Block:
    """The queries and the keys of one attention call."""

    queries: slice
    keys: slice | Tensor
    mask: Tensor | None = None
    """An additive mask, queries by keys."""
    is_causal: bool = False


@dataclass(frozen=True)
class BlockPlan:
    """The attention calls that cover one pack."""

    blocks: list[Block]
    """The blocks that hold each query once, in order."""
    shared: list[Block]
    """Further keys that every query of a run sees, and that its blocks leave out."""


def _selected(keys_S: np.ndarray) -> slice | np.ndarray:
    """Returns the index of the chosen keys: a slice where that will do, since it copies nothing."""
    keys = np.flatnonzero(keys_S)
    low = int(keys[0])
    high = int(keys[-1]) + 1
    return slice(low, high) if high - low == len(keys) else keys


def _for_torch(keys: slice | np.ndarray) -> slice | Tensor:
    return keys if isinstance(keys, slice) else torch.from_numpy(keys)


class _Planner:
    """It works in numpy, whose calls on such small arrays cost a fraction of torch's."""

    def __init__(self, pack: Pack, queries_Q: np.ndarray, window: int | None, dtype: torch.dtype) -> None:
        self._window = window
        self._dtype = dtype
        self._positions_S = pack.positions_S.numpy()
        self._positions_Q = pack.positions_T.numpy()[queries_Q]
        self._own_key_Q = pack.num_past + queries_Q
        # The rows of `queries_Q` that see each key.
        self._first_S = np.searchsorted(queries_Q, pack.first_query_S.numpy()).astype(np.int32)
        self._end_S = np.searchsorted(queries_Q, pack.end_query_S.numpy()).astype(np.int32)
        # How many keys each row has in common with the row before it.
        seen = self._end_S > self._first_S
        size = len(queries_Q) + 1
        opened = self._first_S[seen] + 1
        closed = self._end_S[seen]
        changes = np.bincount(opened, minlength=size) - np.bincount(closed, minlength=size)
        self._common_Q = changes.cumsum()[:-1]

    def plan(self, share: bool) -> BlockPlan:
        plan = BlockPlan([], [])
        for start, stop in self._stretches():
            run = min(self._plain_run(start, stop), self._window or stop)
            if run >= CAUSAL_RUN:
                first_key = int(self._own_key_Q[start])
                plan.blocks.append(
                    Block(slice(start, start + run), slice(first_key, first_key + run), is_causal=True)
                )
            elif run >= LONG_RUN:
                self._add_blocks(plan, start, start + run, share)
            else:
                run = 0
            if start + run < stop:
                self._add_blocks(plan, start + run, stop, share)
        return plan

    def _stretches(self) -> list[tuple[int, int]]:
        """Splits wherever a long run of ancestors ends or begins, so that no block pays for another's."""
        positions = self._positions_Q
        common = self._common_Q[1:]
        changed = np.maximum(positions[:-1] + 1, positions[1:]) - common
        bounds = np.flatnonzero(changed >= LONG_RUN) + 1
        return list(pairwise(sorted({0, len(positions), *bounds.tolist()})))

    def _plain_run(self, start: int, stop: int) -> int:
        """Returns how many rows from `start` on are one unbroken path from its root."""
        steps = np.arange(stop - start)
        continues = (self._positions_Q[start:stop] == steps) & (self._common_Q[start:stop] == steps)
        continues &= self._own_key_Q[start:stop] == self._own_key_Q[start] + steps
        return int(continues.cumprod().sum())

    def _add_blocks(self, plan: BlockPlan, start: int, stop: int, share: bool) -> None:
        shared_S = (self._first_S <= start) & (self._end_S >= stop)
        shared_S[self._own_key_Q[start]] = False  # every row must keep a key of its own
        if self._window:
            shared_S &= self._positions_S > self._positions_Q[start:stop].max() - self._window
        if share and shared_S.sum() >= LONG_RUN:
            plan.shared.append(Block(slice(start, stop), _for_torch(_selected(shared_S))))
        else:
            shared_S[:] = False
        # Training keeps each block's gathered keys for the backward pass, so it wants fewer blocks.
        size = BLOCK_QUERIES if share else 2 * BLOCK_QUERIES
        for row in range(start, stop, size):
            plan.blocks.append(self._masked_block(row, min(row + size, stop), shared_S))

    def _masked_block(self, start: int, stop: int, left_out_S: np.ndarray) -> Block:
        rows = np.arange(start, stop, dtype=np.int32)[:, None]
        positions = self._positions_Q[start:stop, None]
        needed_S = (np.maximum(self._first_S, start) < np.minimum(self._end_S, stop)) & ~left_out_S
        if self._window:
            needed_S &= self._positions_S > positions.min() - self._window
        keys = _selected(needed_S)
        visible = (self._first_S[keys] <= rows) & (rows < self._end_S[keys])
        if self._window:
            visible &= self._positions_S[keys] > positions - self._window
        mask = torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf)))
        return Block(slice(start, stop), _for_torch(keys), mask.to(self._dtype))


def plan_blocks(
    pack: Pack, queries_Q: Tensor, window: int | None, dtype: torch.dtype, share: bool
) -> BlockPlan:
    return _Planner(pack, queries_Q.numpy(), window, dtype).plan(share)


class BlockedTreeAttention(TreeAttention):
    """Tree attention for CPUs, which makes one flash-attention call for each block."""

    def __call__(
        self, query_1HQD: Tensor, key_1GSD: Tensor, value_1GSD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._plans:
            share = torch.is_inference_mode_enabled()
            self._plans[window] = plan_blocks(self.pack, self.queries_Q, window, query_1HQD.dtype, share)
        plan: BlockPlan = self._plans[window]

        def attend(block: Block) -> tuple[Tensor, Tensor]:
            keys = key_1GSD[:, :, block.keys]
            values = value_1GSD[:, :, block.keys]
            output, log_sum = _flash_attention(
                query_1HQD[:, :, block.queries],
                keys,
                values,
                is_causal=block.is_causal,
                attn_mask=block.mask,
                scale=scale,
            )
            return output.transpose(1, 2), log_sum.transpose(1, 2)

        outputs, log_sums = zip(*map(attend, plan.blocks), strict=True)
        output_1QHD = torch.cat(outputs, dim=1)
        if plan.shared:
            log_sum_1QH = torch.cat(log_sums, dim=1)
            for block in plan.shared:
                output, log_sum = attend(block)
                weight = (log_sum - log_sum_1QH[:, block.queries]).sigmoid()
                output_1QHD[:, block.queries].lerp_(output, weight[..., None].to(output.dtype))
        return output_1QHD
