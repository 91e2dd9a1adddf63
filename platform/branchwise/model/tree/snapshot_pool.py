"""All that a hybrid's linear layers remember of some paths, in tensors that a graph always finds in place.

Shapes: L linear layers, S slots, H value heads, K key width, V value width, X convolved channels, and
W the convolution's width less one.
"""

import torch
from torch import Tensor

from branchwise.model.spec import SnapshotShape

EMPTY_SLOT = 0
"""It holds the zeros that every path starts from."""


class SnapshotPool:
    """A slot for each snapshot. It grows only for a request that needs more at once than it has."""

    def __init__(self, shape: SnapshotShape, capacity: int, device: torch.device) -> None:
        self.shape = shape
        self._rows = {number: row for row, number in enumerate(shape.layers)}
        self._states_LSHKV = torch.zeros(len(shape.layers), 1, *shape.state, device=device)
        self._tails_LSWX = torch.zeros(len(shape.layers), 1, *shape.tail, device=device)
        self.free: list[int] = []
        """A stack, so that freed slots are reused first and a CPU touches no page that it does not need."""
        self.grow(capacity)

    @property
    def capacity(self) -> int:
        return self._states_LSHKV.shape[1] - 1

    @property
    def device(self) -> torch.device:
        return self._states_LSHKV.device

    def grow(self, added: int) -> None:
        def larger(old: Tensor) -> Tensor:
            new = old.new_empty(len(old), old.shape[1] + added, *old.shape[2:])
            new[:, : old.shape[1]] = old
            return new

        slots = range(self.capacity + added, self.capacity, -1)
        self._states_LSHKV, self._tails_LSWX = larger(self._states_LSHKV), larger(self._tails_LSWX)
        self.free[:0] = slots

    def get_layer(self, number: int) -> tuple[Tensor, Tensor]:
        """Returns views of a layer's states (S, H, K, V) and tails (S, W, X)."""
        return self._states_LSHKV[self._rows[number]], self._tails_LSWX[self._rows[number]]
