"""The token tree: segments that point at their parents, and forests that merge equal ones."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

# Long text is held as a chain of pieces, so a pass can end, and a cached prefix can match, inside it.
PIECE_TOKENS = 256


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Segment:
    """A run of tokens. With its ancestors it is a path: one ordinary causal sequence."""

    parent: "Segment | None"
    tokens: Sequence[int]
    reads: Sequence[int]
    """Offsets into `tokens` whose final states the readout takes."""
    depth: int
    """The position of its first token."""
    key: bytes
    """A digest of the whole path up to here. Segments with equal keys compute equal states."""
    reusable: bool
    """Whether it is part of a state or a menu, which later requests may repeat."""
    layers: int | None = None
    """How many layers compute it and all of its tree, or None for all."""

    @property
    def end(self) -> int:
        return self.depth + len(self.tokens)

    def lineage(self) -> Iterator["Segment"]:
        """Yields this segment, then each ancestor up to the root."""
        segment: Segment | None = self
        while segment is not None:
            yield segment
            segment = segment.parent


def extend(
    parent: Segment | None,
    tokens: Sequence[int],
    reads: Sequence[int] = (),
    reusable: bool = False,
    owner: bytes = b"",
) -> Segment:
    """Continues the path that ends in `parent`, and returns its new end. Owners never share a root."""
    for start in range(0, len(tokens), PIECE_TOKENS):
        piece = tokens[start : start + PIECE_TOKENS]
        offsets = [read - start for read in reads if start <= read < start + PIECE_TOKENS]
        content = array("i", [len(piece), *piece, *offsets]).tobytes()
        key = hashlib.blake2b(content, digest_size=16, key=parent.key if parent else owner).digest()
        parent = Segment(parent, piece, offsets, parent.end if parent else 0, key, reusable)
    assert parent is not None, "a path starts with at least one token"
    return parent


def stop_after(path: Segment, layers: int) -> Segment:
    """Returns the path for only the first layers. It has other keys, since a deeper pass cannot use it."""
    parent = None
    for segment in list(path.lineage())[::-1]:
        parent = replace(segment, parent=parent, key=segment.key + layers.to_bytes(2), layers=layers)
    assert parent
    return parent


class Forest:
    """Paths merged wherever they share whole leading segments."""

    def __init__(self, paths: Iterable[Segment] = ()) -> None:
        self._segments: dict[bytes, Segment] = {}
        self.num_tokens = 0
        self.add(paths)

    def add(self, paths: Iterable[Segment]) -> Self:
        for path in paths:
            for segment in path.lineage():
                if segment.key in self._segments:
                    break
                self._segments[segment.key] = segment
                self.num_tokens += len(segment.tokens)
        return self

    def depth_first(self) -> list[Segment]:
        """Returns the segments in an order in which each one's descendants follow it in one unbroken run."""
        children: dict[bytes | None, list[Segment]] = {}
        for segment in self._segments.values():
            children.setdefault(segment.parent.key if segment.parent else None, []).append(segment)
        order = []
        pending = children.get(None, [])[::-1]
        while pending:
            order.append(pending.pop())
            pending += children.get(order[-1].key, [])[::-1]
        return order
