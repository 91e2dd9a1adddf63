"""Dividing a pack into the chunks of a hybrid's recurrence. It is done once on the host, for all the layers.

Shapes: T tokens, W the convolution's width.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from branchwise.model.tree.forest import Segment

CHUNK_TOKENS = 64


@dataclass
class TokenChunk:
    """A run of tokens that all hang from one state."""

    origin: int
    """The row whose state it starts from."""
    start: int
    level: int
    """How many chunks of this pack come before it on its path."""
    length: int = 0
    exported: list[int] = field(default_factory=list)
    """Its tokens after which the state is needed: by a later chunk, or for a snapshot."""


class ChunkPlan:
    """Its rows are the pack's tokens, the tails of the snapshots that it goes on from, and one of zeros."""

    def __init__(
        self,
        segments: Sequence[Segment],
        conv_width: int,
        past: Mapping[bytes, int] | None = None,
        wanted: Mapping[bytes, int] | None = None,
    ) -> None:
        """`past` has the slot of each parent that is not among `segments`, and `wanted` the slots to fill."""
        past = past or {}
        bounds = list(accumulate((len(segment.tokens) for segment in segments), initial=0))
        self.num_tokens = bounds[-1]
        tail = conv_width - 1
        self.zero_row = self.num_tokens + tail * len(past)
        last_rows = {segment.key: end - 1 for segment, end in zip(segments, bounds[1:], strict=True)}
        subtree_ends = {key: row + 1 for key, row in last_rows.items()}
        last_rows |= {key: self.num_tokens + tail * number - 1 for number, key in enumerate(past, start=1)}
        self.past = {last_rows[key]: slot for key, slot in past.items()}
        self.wanted = {last_rows[key]: slot for key, slot in (wanted or {}).items()}
        """Both give a snapshot's slot by the last row of its path."""

        for segment in reversed(segments):
            if segment.parent and (key := segment.parent.key) in subtree_ends:
                subtree_ends[key] = max(subtree_ends[key], subtree_ends[segment.key])
        self.ends_T = np.repeat(list(subtree_ends.values()), np.diff(bounds))
        """Within a chunk, token j is on the path to token i when j <= i < ends[j]."""

        origins = [last_rows[segment.parent.key] if segment.parent else self.zero_row for segment in segments]
        parents = np.arange(-1, self.zero_row)
        parents[self.num_tokens :: tail] = self.zero_row
        parents[bounds[:-1]] = origins
        windows = [np.arange(self.num_tokens)]
        for _ in range(tail):
            windows.insert(0, parents[windows[0]])
        self.windows_WT = np.stack(windows)
        """The rows that each token's convolution reads, itself last."""

        self.chunks: list[TokenChunk] = []
        for parent, start, end in zip(origins, bounds, bounds[1:], strict=False):
            self._add_run(parent, start, end)
        for token in sorted({chunk.origin for chunk in self.chunks}.union(self.wanted)):
            if token < self.num_tokens:
                self._find_chunk(token).exported.append(token)

    def _find_chunk(self, token: int) -> TokenChunk:
        return self.chunks[bisect_right(self.chunks, token, key=lambda chunk: chunk.start) - 1]

    def _add_run(self, parent: int, start: int, end: int) -> None:
        while start < end:
            last = self.chunks[-1] if self.chunks else None
            joins = (
                last
                and last.length < CHUNK_TOKENS
                and (parent == last.origin or last.start <= parent < start)
            )
            if not joins:
                level = self._find_chunk(parent).level + 1 if parent < start else 0
                self.chunks.append(TokenChunk(parent, start, level))
            taken = min(end - start, CHUNK_TOKENS - self.chunks[-1].length)
            self.chunks[-1].length += taken
            start += taken
            parent = start - 1
