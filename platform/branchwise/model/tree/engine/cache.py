"""The prefix cache: computed segments' keys, values and read states, least recently used out first.

Keys and values live in one pool with a slot for each token, so a layer fetches all of a pass's past in
one gather, and a CUDA graph always finds it at the same address. Versions that share a cache have
different keys.
"""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from branchwise.errors import InputError
from branchwise.model.spec import SnapshotShape
from branchwise.model.tree.forest import Segment
from branchwise.model.tree.snapshot_pool import SnapshotPool

# Room beyond the budget for the request in hand.
WORKING_SNAPSHOTS = 3
MAX_SNAPSHOTS = 1024
# Of a GPU's budget. Most states take less room than their snapshot, and are of no use without it.
SNAPSHOTS_SHARE = 0.75


@dataclass(frozen=True)
class CacheEntry:
    """One cached segment: its tokens' slots in the pool, and its read states."""

    slots: np.ndarray
    states: Tensor
    """The states at the segment's read positions. Without them a warm menu could not feed the pointer."""
    snapshot: int | None = None
    """The slot of a hybrid's linear layers at the segment's end, if they were saved."""


class PrefixCache:
    """Keeps computed segments, by key, within a budget of bytes."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        budget_bytes: int,
        working_tokens: int,
        snapshot: SnapshotShape | None = None,
    ) -> None:
        """`shape` is (attention layers, key and value heads, head width).

        `working_tokens` is room beyond the budget for the request in hand. Between calls it is empty.
        """
        layers, heads, width = shape
        self.snapshot_bytes = snapshot.num_bytes if snapshot else 0
        """What a snapshot takes of `budget_bytes`."""
        self.max_snapshots = min(MAX_SNAPSHOTS, budget_bytes // snapshot.num_bytes) if snapshot else 0
        # A CPU commits only the pages in use, so there either pool may take all. A GPU commits both at once.
        if snapshot and device.type != "cpu":
            self.max_snapshots = int(SNAPSHOTS_SHARE * self.max_snapshots)
            budget_bytes -= self.max_snapshots * snapshot.num_bytes
            self.snapshot_bytes = 0
        self.budget_bytes = budget_bytes
        self.num_bytes = 0
        self._token_bytes = layers * heads * width * dtype.itemsize
        capacity = budget_bytes // self._token_bytes + working_tokens
        slots = self.max_snapshots + WORKING_SNAPSHOTS
        try:
            self.pool = torch.empty(layers, capacity + 1, heads, width, dtype=dtype, device=device)
            self.snapshots = SnapshotPool(snapshot, slots, device) if snapshot else None
        except RuntimeError:
            size = capacity * self._token_bytes / 2**20
            raise InputError(
                f"There is no room for {size:,.0f} MiB of keys and values. Lower the cache's size."
            ) from None
        # Padding reads and writes here. It must be finite, since a masked NaN still spoils a sum.
        self.scratch_slot = capacity
        self.pool[:, capacity] = 0
        # A stack, so that freed slots are reused first and a CPU never touches pages that it does not need.
        self._free = np.arange(capacity)[::-1].copy()
        self._num_free = capacity
        self._entries: OrderedDict[bytes, CacheEntry] = OrderedDict()
        self._single_use: set[bytes] = set()
        self.held: set[bytes] = set()
        """What a paused request needs in order to go on. It is never evicted."""

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def has_snapshot(self, key: bytes) -> bool:
        return self._entries[key].snapshot is not None

    def use(self, segment: Segment) -> CacheEntry:
        self._entries.move_to_end(segment.key)
        return self._entries[segment.key]

    def next_slots(self, count: int) -> np.ndarray:
        """Returns the slots that the next `add` will take. A pass that fails before then leaks nothing."""
        assert count <= self._num_free, "the working room covers one path and one pack"
        return self._free[self._num_free - count : self._num_free][::-1].copy()

    def add(self, segments: Sequence[Segment], states: Sequence[Tensor]) -> None:
        for segment, read_states in zip(segments, states, strict=True):
            entry = CacheEntry(self.next_slots(len(segment.tokens)), read_states.clone())
            self._num_free -= len(entry.slots)
            self._entries[segment.key] = entry
            self.num_bytes += self._size(entry)
            if not segment.reusable:
                self._single_use.add(segment.key)

    def next_snapshots(self, needed: int, optional: int, in_use: Collection[bytes]) -> list[int]:
        """Returns slots for the needed snapshots, and for what it can of the others. The oldest make room."""
        assert self.snapshots
        pool = self.snapshots
        count = needed + min(optional, self.max_snapshots)
        self._free_snapshots(count, self.held.union(in_use))
        if len(pool.free) < needed:
            pool.grow(needed - len(pool.free) + WORKING_SNAPSHOTS)
        return pool.free[: -count - 1 : -1]

    def _free_snapshots(self, count: int, needed: Collection[bytes]) -> None:
        """Evicts the oldest entries until that many slots are free. A path with no snapshot is of no use."""
        lacking = count - len(self.snapshots.free) if self.snapshots else 0
        oldest: list[bytes] = []
        num_to_evict = 0
        for key, entry in self._entries.items():
            if lacking <= 0:
                break
            if key not in needed:
                oldest.append(key)
                if entry.snapshot is not None:
                    lacking -= 1
                    num_to_evict = len(oldest)
        for key in oldest[:num_to_evict]:
            self._evict(key)

    def add_snapshots(self, slots: Mapping[bytes, int]) -> None:
        for key, slot in slots.items():
            if self.snapshots and not self.has_snapshot(key):
                self.snapshots.free.remove(slot)
                self._entries[key] = replace(self._entries[key], snapshot=slot)
                self.num_bytes += self.snapshot_bytes

    def trim(self) -> None:
        """Drops what was kept only for an earlier chunk, then whatever is over the budget."""
        for key in [key for key in self._single_use if key not in self.held]:
            self._evict(key)
        if self.snapshots:
            self._free_snapshots(self.snapshots.capacity - self.max_snapshots, self.held)
        excess = self.num_bytes - self.budget_bytes
        oldest = []
        for key, entry in self._entries.items():
            if excess <= 0:
                break
            if key not in self.held:
                oldest.append(key)
                excess -= self._size(entry)
        for key in oldest:
            self._evict(key)

    def clear(self) -> None:
        for key in list(self._entries):
            self._evict(key)

    def _size(self, entry: CacheEntry) -> int:
        snapshot_bytes = 0 if entry.snapshot is None else self.snapshot_bytes
        return len(entry.slots) * self._token_bytes + entry.states.nbytes + snapshot_bytes

    def _evict(self, key: bytes) -> None:
        entry = self._entries.pop(key)
        self._single_use.discard(key)
        self._free[self._num_free : self._num_free + len(entry.slots)] = entry.slots[::-1]
        self._num_free += len(entry.slots)
        self.num_bytes -= self._size(entry)
        if self.snapshots and entry.snapshot is not None:
            self.snapshots.free.append(entry.snapshot)
