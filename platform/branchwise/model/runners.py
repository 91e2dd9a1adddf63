"""Running one pass against the cache's pool: as it comes on CPU, in bucketed shapes on a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.attention import TreeAttention
from branchwise.model.blocked import BlockedTreeAttention
from branchwise.model.cache import PrefixCache
from branchwise.model.flex import BLOCK, FlexTreeAttention, bucket
from branchwise.model.forest import extend
from branchwise.model.fused import FusedBackbone
from branchwise.model.pack import Pack, lay_out

# A larger pass keeps the GPU busy for longer than its kernels take to launch, so a graph gains nothing.
GRAPH_TOKENS = 1024
MOST_GRAPHS = 64


class Slots(NamedTuple):
    """Where in the pool a pass finds its past, and where it leaves the tokens that are to be kept."""

    past: Tensor
    kept_rows: Tensor
    kept: Tensor


class Runner:
    attention: type[TreeAttention] = BlockedTreeAttention

    def __init__(self, backbone: FusedBackbone, cache: PrefixCache) -> None:
        self._backbone = backbone
        self._cache = cache

    def __call__(self, pack: Pack, slots: Slots) -> Tensor:
        """The final states at the pack's read positions."""
        pool = self._cache.pool

        def exchange(layer: int, new: Tensor) -> Tensor:
            if len(slots.kept):
                pool[layer].index_copy_(0, slots.kept, new.index_select(0, slots.kept_rows))
            if not pack.num_past:
                return new
            joined = new.new_empty(len(pack.positions_S), *new.shape[1:])
            torch.index_select(pool[layer], 0, slots.past, out=joined[: pack.num_past])
            joined[pack.num_past :] = new
            return joined

        return self._backbone(pack, self.attention, exchange)

    def warm_up(self, pack_tokens: int) -> None:
        """Nothing on CPU has to be compiled."""


def _past_bucket(size: int) -> int:
    """0, 512, 2048, 8192... Coarse, because attention skips padded keys and each shape costs a compile."""
    padded = 4 * BLOCK if size else 0
    while padded < size:
        padded *= 4
    return padded


class BucketedRunner(Runner):
    """Pads each pass to one of a few shapes, so that kernels compile once and small passes replay a graph."""

    attention = FlexTreeAttention

    def __init__(self, backbone: FusedBackbone, cache: PrefixCache) -> None:
        super().__init__(backbone, cache)
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._graph_memory = torch.cuda.graph_pool_handle() if cache.pool.is_cuda else None

    def __call__(self, pack: Pack, slots: Slots) -> Tensor:
        tokens, past = bucket(len(pack.tokens_T)), _past_bucket(pack.num_past)
        reads, scratch = BLOCK if len(pack.reads_R) <= BLOCK else tokens, self._cache.scratch_slot
        inputs = (
            *pack.padded(tokens, past, reads),
            F.pad(slots.past, (0, past - len(slots.past)), value=scratch),
            F.pad(slots.kept_rows, (0, tokens - len(slots.kept))),
            F.pad(slots.kept, (0, tokens - len(slots.kept)), value=scratch),
        )
        # One tensor, so one copy to the device.
        flat, sizes = torch.cat(inputs), tuple(map(len, inputs))
        has_room = sizes in self._graphs or len(self._graphs) < MOST_GRAPHS
        if self._cache.pool.is_cuda and tokens <= GRAPH_TOKENS and has_room:
            states = self._replay(flat, sizes)
        else:
            states = self._run(flat.to(self._cache.pool.device), sizes)
        return states[: len(pack.reads_R)].clone()

    def _run(self, flat: Tensor, sizes: Sequence[int]) -> Tensor:
        # Copies, because a compiled kernel is specialised on a view's offset into its base.
        parts = [part.clone() for part in flat.split(list(sizes))]
        return super().__call__(Pack(*parts[: len(Pack._fields)]), Slots(*parts[len(Pack._fields) :]))

    def _replay(self, flat: Tensor, sizes: tuple[int, ...]) -> Tensor:
        if sizes not in self._graphs:
            inputs, graph = flat.cuda(), torch.cuda.CUDAGraph()
            self._run(inputs, sizes)  # compiling and tuning cannot happen during capture
            with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
                states = self._run(inputs, sizes)
            self._graphs[sizes] = graph, inputs, states
        graph, inputs, states = self._graphs[sizes]
        inputs.copy_(flat)
        graph.replay()
        return states

    def warm_up(self, pack_tokens: int) -> None:
        """Compiles for, and captures, each bucket up to the pack budget, cold and after a short past."""
        nothing = torch.empty(0, dtype=torch.long)
        for tokens in sorted({bucket(size) for size in range(1, pack_tokens + 1, BLOCK)}):
            for past in (0, 1):
                pack, _ = lay_out([extend(None, [0], [0])])
                scratch = torch.full((past,), self._cache.scratch_slot)
                self(pack.padded(tokens, past, 1), Slots(scratch, nothing, nothing))
