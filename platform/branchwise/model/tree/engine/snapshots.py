"""Which cached segments a hybrid can go on from, and which new ones get a snapshot.

A linear layer can resume only where its state was saved, and one snapshot is as large as the keys and values
of hundreds of tokens. So only the ends of states and menus get one, and not each of their pieces.
"""

from collections import defaultdict
from collections.abc import Sequence

from branchwise.model.tree.engine.cache import PrefixCache
from branchwise.model.tree.forest import Segment

# A shorter path is computed again, which costs less than its snapshot would push out of the cache.
MIN_TOKENS = 64


class SnapshotPlan:
    """The decisions for one forest, whose segments are in depth-first order."""

    def __init__(self, segments: Sequence[Segment], cache: PrefixCache) -> None:
        self._cache = cache
        self._indices = {segment.key: index for index, segment in enumerate(segments)}
        self._children: dict[bytes, list[Segment]] = defaultdict(list)
        for segment in segments:
            if segment.parent:
                self._children[segment.parent.key].append(segment)
        self.hits: set[bytes] = set()
        """The cached segments that need no computing. They must stay cached until the forest is done."""
        for segment in reversed(segments):
            if segment.key in cache:
                is_covered = all(child.key in self.hits for child in self._children[segment.key])
                if is_covered or cache.has_snapshot(segment.key):
                    self.hits.add(segment.key)

    def wanted(self, segments: Sequence[Segment]) -> dict[bytes, int]:
        """Returns slots for the segments that a later pass goes on from, or a later request may."""
        last = self._indices[segments[-1].key]
        for_this_forest = []
        for_later = []
        for segment in segments:
            children = self._children[segment.key]
            if any(self._indices[child.key] > last and child.key not in self.hits for child in children):
                for_this_forest.append(segment.key)
            elif segment.reusable and segment.end >= MIN_TOKENS:
                is_a_middle_piece = len(children) == 1 and children[0].reusable
                if not is_a_middle_piece:
                    for_later.append(segment.key)
        slots = self._cache.next_snapshots(len(for_this_forest), len(for_later), self.hits)
        return dict(zip(for_this_forest + for_later, slots, strict=False))
