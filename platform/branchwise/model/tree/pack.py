"""A pack: the segments of one forward pass, laid out flat.

Shapes: T tokens computed in this pass, S keys (the past ones, then those T), R read positions.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.tree.forest import Segment


class Pack(NamedTuple):
    """The tensors of one forward pass: its tokens, who sees whom, and the positions to read."""

    tokens_T: Tensor
    positions_S: Tensor
    first_query_S: Tensor
    end_query_S: Tensor
    """Token i sees key j when first_query[j] <= i < end_query[j]: the key's own run and its subtree."""
    reads_R: Tensor

    @property
    def num_past(self) -> int:
        return len(self.positions_S) - len(self.tokens_T)

    @property
    def positions_T(self) -> Tensor:
        return self.positions_S[self.num_past :]

    def to(self, device: torch.device) -> "Pack":
        return Pack(*(tensor.to(device) for tensor in self))

    def padded(self, num_tokens: int, num_past: int, num_reads: int) -> "Pack":
        """Pads to those sizes. Nothing sees an added past key, and an added token sees only itself."""
        added = torch.arange(len(self.tokens_T), num_tokens)

        def keyed(values_S: Tensor, for_added: Tensor) -> Tensor:
            past = values_S[: self.num_past]
            new = values_S[self.num_past :]
            return torch.cat([F.pad(past, (0, num_past - self.num_past)), new, for_added])

        return Pack(
            F.pad(self.tokens_T, (0, len(added))),
            keyed(self.positions_S, torch.zeros_like(added)),
            keyed(self.first_query_S, added),
            keyed(self.end_query_S, added + 1),
            F.pad(self.reads_R, (0, num_reads - len(self.reads_R))),
        )


def lay_out(segments: Sequence[Segment]) -> tuple[Pack, list[Segment]]:
    """Returns the pack, and its past: the ancestors whose keys and values must come from outside it.

    `segments` keep their forest's depth-first order, but any may be left out.
    """
    bounds = list(accumulate((len(segment.tokens) for segment in segments), initial=0))
    first = {segment.key: bounds[index] for index, segment in enumerate(segments)}
    end = {segment.key: bounds[index + 1] for index, segment in enumerate(segments)}

    past: list[Segment] = []
    for segment in segments:
        unseen = []
        ancestors = segment.parent.lineage() if segment.parent else ()
        for ancestor in ancestors:
            if ancestor.key in first:
                break
            first[ancestor.key] = end[ancestor.key] = first[segment.key]
            unseen.append(ancestor)
        past += reversed(unseen)

    keyed = [*past, *segments]
    for segment in sorted(keyed, key=lambda segment: -segment.depth):
        if segment.parent:
            end[segment.parent.key] = max(end[segment.parent.key], end[segment.key])

    lengths = np.array([len(segment.tokens) for segment in keyed])
    offsets = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    first_query = np.repeat([first[segment.key] for segment in keyed], lengths)
    first_query[-bounds[-1] :] = np.arange(bounds[-1])
    reads = [first[segment.key] + read for segment in segments for read in segment.reads]
    pack = Pack(
        tokens_T=torch.tensor([token for segment in segments for token in segment.tokens]),
        positions_S=torch.from_numpy(np.repeat([segment.depth for segment in keyed], lengths) + offsets),
        first_query_S=torch.from_numpy(first_query),
        end_query_S=torch.from_numpy(np.repeat([end[segment.key] for segment in keyed], lengths)),
        reads_R=torch.tensor(reads, dtype=torch.long),
    )
    return pack, past
