"""Running one pass against the cache's pool: as it comes on CPU, in bucketed shapes on a GPU."""

import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.lanes import ONE_LANE, Lanes, lanes_for
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.attention.blocked import BlockedTreeAttention
from branchwise.model.tree.attention.flex import BLOCK, FlexTreeAttention, bucket
from branchwise.model.tree.engine.backbone import FusedBackbone
from branchwise.model.tree.engine.cache import PrefixCache
from branchwise.model.tree.forest import extend
from branchwise.model.tree.pack import Pack, lay_out
from branchwise.model.tree.recurrence import TreeRecurrence

# A larger pass keeps the GPU busy for longer than its kernels take to launch, so a graph gains nothing.
GRAPH_TOKENS = 1024
MOST_GRAPHS = 64
# Loading a kernel waits for the whole device, which would spoil another thread's capture.
_COMPILING_OR_CAPTURING = threading.Lock()
_ONE_TOKEN = extend(None, [0], [0])


class Slots(NamedTuple):
    """Where in the pool a pass finds its past, and where it leaves the tokens that are to be kept."""

    past: Tensor
    kept_rows: Tensor
    kept: Tensor


class Runner:
    """Runs each pass in its own shape, reading and writing the cache's pool."""

    attention: type[TreeAttention] = BlockedTreeAttention

    def __init__(self, backbone: FusedBackbone, cache: PrefixCache) -> None:
        self.backbone = backbone
        self._cache = cache
        if backbone.compute.is_int8:
            from branchwise.model.tree.attention.ordered import OrderedTreeAttention  # it needs numba

            self.attention = OrderedTreeAttention
        self.setup_seconds = 0.0
        """The time spent on capturing graphs, which says nothing about the speed of later passes."""

    def __call__(self, pack: Pack, slots: Slots, recurrence: TreeRecurrence | None = None) -> Tensor:
        """Returns the final states at the pack's read positions."""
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

        lanes = ONE_LANE if recurrence else self._lanes(len(pack.tokens_T))
        return lanes.run(self.backbone, pack, self.attention, exchange, recurrence, lanes)

    def _lanes(self, num_tokens: int) -> Lanes:
        return lanes_for(self.backbone.compute, num_tokens)

    def compile(self) -> None:
        """On CPU only int8 has kernels to compile, and one token meets them all."""
        if self.backbone.compute.is_int8:
            self._run_blank(1, 0)

    def _run_blank(self, tokens: int, past: int) -> None:
        pack = _blank(tokens, past, tokens).to(self._cache.pool.device)
        conv_width = self.backbone.conv_width
        recurrence = TreeRecurrence([_ONE_TOKEN], conv_width, pack.tokens_T.device) if conv_width else None
        self.backbone(pack, self.attention, partial(_after_zeros, past), recurrence)

    def common_shapes(self, pack_tokens: int) -> list[tuple[Pack, Slots]]:
        """Passes that are worth running once before any request."""
        return []


def _blank(tokens: int, past: int, reads: int) -> Pack:
    return lay_out([_ONE_TOKEN])[0].padded(tokens, past, reads)


def _past_bucket(size: int) -> int:
    """Rounds up to 0, 512, 2048, 8192... Coarse, as attention skips padded keys and a shape costs a graph."""
    padded = 4 * BLOCK if size else 0
    while padded < size:
        padded *= 4
    return padded


class BucketedRunner(Runner):
    """Pads each pass to one of a few shapes, so that small passes can replay a graph."""

    attention = FlexTreeAttention

    def __init__(self, backbone: FusedBackbone, cache: PrefixCache) -> None:
        super().__init__(backbone, cache)
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._shapes_seen: set[tuple[int, ...]] = set()
        self._graph_memory = torch.cuda.graph_pool_handle() if cache.pool.is_cuda else None

    def __call__(self, pack: Pack, slots: Slots, recurrence: TreeRecurrence | None = None) -> Tensor:
        tokens = bucket(len(pack.tokens_T))
        past = _past_bucket(pack.num_past)
        reads = BLOCK if len(pack.reads_R) <= BLOCK else tokens
        scratch = self._cache.scratch_slot
        inputs = (
            *pack.padded(tokens, past, reads),
            F.pad(slots.past, (0, past - len(slots.past)), value=scratch),
            F.pad(slots.kept_rows, (0, tokens - len(slots.kept))),
            F.pad(slots.kept, (0, tokens - len(slots.kept)), value=scratch),
        )
        # One tensor, so one copy to the device.
        flat = torch.cat(inputs)
        sizes = tuple(map(len, inputs))
        # A hybrid's chunks differ from pack to pack, so it has no graphs.
        if tokens <= GRAPH_TOKENS and self._cache.pool.is_cuda and not recurrence:
            self._capture_if_due(flat, sizes)
        if sizes in self._graphs:
            graph, static_inputs, states = self._graphs[sizes]
            static_inputs.copy_(flat)
            graph.replay()
        else:
            states = self._run(flat.to(self._cache.pool.device), sizes, recurrence)
        return states[: len(pack.reads_R)].clone()

    def _lanes(self, num_tokens: int) -> Lanes:
        """Its attention needs whole blocks of queries."""
        return ONE_LANE

    def _run(self, flat: Tensor, sizes: Sequence[int], recurrence: TreeRecurrence | None = None) -> Tensor:
        # Copies, because a compiled kernel is specialised on a view's offset into its base.
        parts = [part.clone() for part in flat.split(list(sizes))]
        return super().__call__(
            Pack(*parts[: len(Pack._fields)]), Slots(*parts[len(Pack._fields) :]), recurrence
        )

    def _capture_if_due(self, flat: Tensor, sizes: tuple[int, ...]) -> None:
        """Captures a graph for a shape that recurs: during a merge, a runner lasts only a pass or two."""
        is_due = sizes in self._shapes_seen and sizes not in self._graphs and len(self._graphs) < MOST_GRAPHS
        self._shapes_seen.add(sizes)
        if not (is_due and _COMPILING_OR_CAPTURING.acquire(blocking=False)):
            return
        try:
            started = time.monotonic()
            inputs = flat.cuda()
            graph = torch.cuda.CUDAGraph()
            self._run(inputs, sizes)  # compiling and tuning cannot happen during capture
            with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
                states = self._run(inputs, sizes)
        finally:
            _COMPILING_OR_CAPTURING.release()
        self._graphs[sizes] = graph, inputs, states
        self.setup_seconds += time.monotonic() - started

    def compile(self) -> None:
        """Compiles every kernel that a pass can need: for one block of queries or more, and of keys."""
        for tokens, past in ((BLOCK, 0), (BLOCK, BLOCK), (2 * BLOCK, 0)):
            with _COMPILING_OR_CAPTURING:
                self._run_blank(tokens, past)

    def common_shapes(self, pack_tokens: int) -> list[tuple[Pack, Slots]]:
        """Returns each bucket that gets a graph, cold and after a short past. Twice, so it is captured."""
        if self.backbone.conv_width:
            return []
        nothing = torch.empty(0, dtype=torch.long)
        sizes = range(1, min(pack_tokens, GRAPH_TOKENS) + 1, BLOCK)
        return [
            (_blank(tokens, past, 1), Slots(torch.full((past,), self._cache.scratch_slot), nothing, nothing))
            for tokens in sorted(set(map(bucket, sizes)))
            for past in (0, 0, 1, 1)
        ]


def _after_zeros(past: int, layer: int, new: Tensor) -> Tensor:
    return F.pad(new, (0, 0, 0, 0, past, 0)) if past else new
