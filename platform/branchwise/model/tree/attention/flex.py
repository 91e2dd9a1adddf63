"""Tree attention on a GPU: compiled FlexAttention, with a block mask made from the tree's intervals.

Lengths are not compiled in, so one kernel serves every pack and every past of more than a block.

Shapes: H query heads, G key heads, Q queries, S keys, D head width. Q and S are multiples of BLOCK.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from branchwise.model.kernels import RECOMPILE_LIMIT
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.pack import Pack

BLOCK = 128
# The shared memory, in bytes, of the A100. torch tunes its tiles for cards with at least this much.
ROOMY = 166_912
# torch's kernel for CPUs fails to compile unless the lengths are fixed.
FIXED_LENGTHS = {"cpu"}


def bucket(size: int) -> int:
    """Returns the next of 128, 256, 384, 512, 768, 1024, 1536...: few shapes, and at most a third wasted."""
    step = max(BLOCK, 2 ** ((size - 1).bit_length() - 2))
    return int(max(1, -(-size // step)) * step)


@cache
def _compiled_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, fullgraph=True)


def shared_memory(device: torch.device) -> int:
    """Returns the most shared memory that one kernel may use, in bytes."""
    if device.type != "cuda":
        return ROOMY
    properties: Any = torch.cuda.get_device_properties(device)  # its stub lacks the field
    return int(properties.shared_memory_per_block_optin)


def kernel_options(dtype: torch.dtype, head_width: int, limit: int) -> dict[str, int]:
    """Tiles that fit in `limit` bytes of shared memory. `make gpu-rehearsal` compiles them for each card."""
    if dtype == torch.float32:
        # On any card, since torch's larger tiles also take ten times as long to compile.
        tile = 32 if head_width <= 128 else 16
        return {"BLOCK_M": tile, "BLOCK_N": tile, "num_stages": 1}
    if limit >= ROOMY or head_width <= 64:
        return {}
    if head_width <= 128:
        return {"num_stages": 2}
    tiles = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")
    return dict.fromkeys(tiles, 32) | {"num_stages": 2}


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, for each block of queries, how many key blocks are chosen, and their indices first."""
    counts = chosen.int()[None, None]
    return counts.sum(-1, dtype=torch.int32), counts.argsort(dim=-1, descending=True, stable=True).int()


def block_mask(pack: Pack, queries_Q: Tensor, window: int | None) -> BlockMask:
    """Builds the mask from blocks of queries and keys' intervals, so nothing is queries by keys in size.

    It never waits for the device, which lets a CUDA graph capture it.
    """
    first = pack.first_query_S
    end = pack.end_query_S
    positions = pack.positions_S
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
    """Tree attention for GPUs, which makes one compiled FlexAttention call."""

    def __call__(
        self, query_1HQD: Tensor, key_1GSD: Tensor, value_1GSD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._plans:
            self._plans[window] = block_mask(self.pack, self.queries_Q, window)
        options = kernel_options(query_1HQD.dtype, query_1HQD.shape[-1], shared_memory(query_1HQD.device))
        # On every call, because these settings belong to the calling thread.
        with (
            torch._dynamo.config.patch(
                recompile_limit=RECOMPILE_LIMIT,
                accumulated_recompile_limit=RECOMPILE_LIMIT,
                assume_static_by_default=query_1HQD.device.type in FIXED_LENGTHS,
                automatic_dynamic_shapes=False,
            ),
            # Or sizes that happen to be equal in the first pass would have to stay equal.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            output: Tensor = _compiled_attention()(
                query_1HQD.contiguous(),
                key_1GSD.contiguous(),
                value_1GSD.contiguous(),
                block_mask=self._plans[window],
                scale=scale,
                enable_gqa=True,
                kernel_options=options | {"IS_DIVISIBLE": True},
            )
        return output.transpose(1, 2)
