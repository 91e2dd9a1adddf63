"""Running one pass against the cache's pool: as it comes on CPU, in bucketed shapes on a GPU."""

from collections.abc import Sequence
from functools import partial
from itertools import islice, product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model import graphs
from branchwise.model.lanes import ONE_LANE, Lanes, choose_lanes
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.attention.blocked import BlockedTreeAttention
from branchwise.model.tree.attention.flex import BLOCK, FlexTreeAttention, bucket
from branchwise.model.tree.chunks import ChunkPlan
from branchwise.model.tree.engine.backbone import WHOLE, FusedBackbone, Reach
from branchwise.model.tree.engine.cache import PrefixCache
from branchwise.model.tree.forest import extend
from branchwise.model.tree.pack import Pack, lay_out
from branchwise.model.tree.recurrence import Recurrence, TreeRecurrence
from branchwise.model.tree.scan import ScanPlan, check_scan, lay_out_scan, scan
from branchwise.model.tree.snapshot_pool import SnapshotPool

_SCANS: WeakKeyDictionary[SnapshotPool, bool] = WeakKeyDictionary()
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
        self.graphs = graphs.Graphs(cache.pool.device, backbone.dtype)

    def __call__(
        self, pack: Pack, slots: Slots, chunks: ChunkPlan | None = None, reach: Reach = WHOLE
    ) -> Tensor:
        """Returns the states at the pack's read positions. `chunks` is for a hybrid."""
        return self._run(pack, slots, self._plain_recurrence(chunks) if chunks else None, reach)

    def _plain_recurrence(self, chunks: ChunkPlan) -> Recurrence:
        return TreeRecurrence(chunks, self._cache.pool.device, self._cache.snapshots)

    def _run(self, pack: Pack, slots: Slots, recurrence: Recurrence | None, reach: Reach) -> Tensor:
        pool = self._cache.pool
        lanes = ONE_LANE if recurrence else self._lanes(len(pack.tokens_T))
        # In lanes, since until the cache is full each write waits for new pages of memory.
        shares = lanes.shares(len(slots.kept)) if len(slots.kept) else []

        def exchange(layer: int, new: Tensor) -> Tensor:
            def keep(rows: slice) -> None:
                pool[layer].index_copy_(0, slots.kept[rows], new.index_select(0, slots.kept_rows[rows]))

            lanes.map(keep, shares)
            if not pack.num_past:
                return new
            joined = new.new_empty(len(pack.positions_S), *new.shape[1:])
            torch.index_select(pool[layer], 0, slots.past, out=joined[: pack.num_past])
            joined[pack.num_past :] = new
            return joined

        return lanes.run(self.backbone, pack, self.attention, exchange, recurrence, lanes, reach)

    def _lanes(self, num_tokens: int) -> Lanes:
        return choose_lanes(self.backbone.compute, num_tokens)

    def compile(self) -> None:
        """On CPU only int8 has kernels to compile, and one token meets them all."""
        if self.backbone.compute.is_int8:
            self._run_blank(1, 0)

    def _run_blank(self, tokens: int, past: int) -> None:
        pack = lay_out([_ONE_TOKEN])[0].padded(tokens, past, tokens).to(self._cache.pool.device)
        recurrence = self._blank_recurrence(tokens) if self._cache.snapshots else None
        self.backbone(pack, self.attention, partial(_after_zeros, past), recurrence)

    def _blank_recurrence(self, tokens: int) -> Recurrence:
        return self._plain_recurrence(ChunkPlan([_ONE_TOKEN], self.backbone.conv_width))

    def common_shapes(self, pack_tokens: int) -> list[tuple[Pack, Slots, ChunkPlan | None]]:
        """Passes that are worth running once before any request."""
        return []


def _past_bucket(size: int) -> int:
    """Rounds up to 0, 512, 2048, 8192... Coarse, as attention skips padded keys and a shape costs a graph."""
    padded = 4 * BLOCK if size else 0
    while padded < size:
        padded *= 4
    return padded


class BucketedRunner(Runner):
    """Pads each pass to one of a few shapes, so that small passes can replay a graph."""

    attention = FlexTreeAttention
    _num_snapshots = 0

    def __call__(
        self, pack: Pack, slots: Slots, chunks: ChunkPlan | None = None, reach: Reach = WHOLE
    ) -> Tensor:
        tokens = bucket(len(pack.tokens_T))
        past = _past_bucket(pack.num_past)
        reads = BLOCK if len(pack.reads_R) <= BLOCK else tokens
        scratch = self._cache.scratch_slot
        snapshots = self._cache.snapshots
        plain = self._plain_recurrence(chunks) if chunks and not self._can_scan() else None
        inputs = (
            *pack.padded(tokens, past, reads),
            F.pad(slots.past, (0, past - len(slots.past)), value=scratch),
            F.pad(slots.kept_rows, (0, tokens - len(slots.kept))),
            F.pad(slots.kept, (0, tokens - len(slots.kept)), value=scratch),
            *(lay_out_scan(chunks, tokens) if chunks and not plain else ()),
        )
        # One tensor, so one copy to the device.
        flat = torch.cat(inputs)
        sizes = tuple(map(len, inputs))
        work = partial(self._run_flat, sizes, plain, reach)
        if tokens > graphs.MAX_GRAPH_TOKENS or plain:
            return work(flat.to(self._cache.pool.device))[: len(pack.reads_R)].clone()
        if snapshots and snapshots.capacity != self._num_snapshots:  # a pool that has grown is elsewhere
            self._num_snapshots = snapshots.capacity
            self.graphs.clear()
        return self.graphs.run(work, flat, (*sizes, reach), len(pack.reads_R))

    def _lanes(self, num_tokens: int) -> Lanes:
        """Its attention needs whole blocks of queries."""
        return ONE_LANE

    def _run_flat(
        self, sizes: Sequence[int], recurrence: Recurrence | None, reach: Reach, flat: Tensor
    ) -> Tensor:
        # Copies, because a compiled kernel is specialised on a view's offset into its base.
        parts = (part.clone() for part in flat.split(list(sizes)))
        pack = Pack(*islice(parts, len(Pack._fields)))
        slots = Slots(*islice(parts, len(Slots._fields)))
        if self._cache.snapshots and not recurrence:
            recurrence = partial(scan, ScanPlan(*parts), self._cache.snapshots)
        return self._run(pack, slots, recurrence, reach)

    def _can_scan(self) -> bool:
        """Checks the recurrence's kernels, once for all the runners that share the cache."""
        pool = self._cache.snapshots
        assert pool
        if pool not in _SCANS:
            with graphs.COMPILING_OR_CAPTURING:
                _SCANS[pool] = check_scan(self.backbone.first_rule(), pool.shape, self.backbone.dtype)
        return _SCANS[pool]

    def _blank_recurrence(self, tokens: int) -> Recurrence:
        pool = self._cache.snapshots
        if not (pool and self._can_scan()):
            return super()._blank_recurrence(tokens)
        plan = lay_out_scan(ChunkPlan([_ONE_TOKEN], self.backbone.conv_width), tokens)
        return partial(scan, plan.to(pool.device), pool)  # it reads only the empty slot, and writes none

    def compile(self) -> None:
        """Compiles every kernel that a pass can need: for one block of queries or more, and of keys."""
        if self._cache.snapshots:
            self._can_scan()
        for tokens, past in ((BLOCK, 0), (BLOCK, BLOCK), (2 * BLOCK, 0)):
            with graphs.COMPILING_OR_CAPTURING:
                self._run_blank(tokens, past)

    def common_shapes(self, pack_tokens: int) -> list[tuple[Pack, Slots, ChunkPlan | None]]:
        """Returns each bucket that gets a graph, cold and after a short past, with a few different trees."""
        if not self.graphs.is_on or (self._cache.snapshots and not self._can_scan()):
            return []
        nothing = torch.empty(0, dtype=torch.long)
        sizes = range(1, min(pack_tokens, graphs.MAX_GRAPH_TOKENS) + 1, BLOCK)
        passes = []
        for tokens, past, forks in product(
            sorted(set(map(bucket, sizes))), (0, 1), range(graphs.RUNS_TO_CAPTURE)
        ):
            segments = []
            for root in range(tokens // 32):
                state = extend(None, [root, *range(forks, forks + 23)], [] if forks else [23])
                segments += [state, *(extend(state, [number, root], [1]) for number in range(forks))]
            pack = lay_out(segments)[0]
            slots = Slots(torch.full((past,), self._cache.scratch_slot), nothing, nothing)
            chunks = ChunkPlan(segments, self.backbone.conv_width) if self._cache.snapshots else None
            passes.append((pack.padded(tokens, past, len(pack.reads_R)), slots, chunks))
        return passes


def _after_zeros(past: int, layer: int, new: Tensor) -> Tensor:
    return F.pad(new, (0, 0, 0, 0, past, 0)) if past else new
