"""What an engine returns. It imports no torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Scores:
    """Some requests' raw logits. Indexing or iterating gives a request's, as an array for each question."""

    logits: np.ndarray
    """Every request's, question after question, in one flat array."""
    counts: Sequence[Sequence[int]]
    """For each request, how many answers each of its questions has."""
    vectors: np.ndarray | None = None
    """A row for each state, or each prefix of a conversation: the unit vector that the guard judges."""

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        if len(parts) < 2:
            return parts[0] if parts else cls(np.empty(0, np.float32), [])
        vectors = [part.vectors for part in parts if part.vectors is not None]
        return cls(
            np.concatenate([part.logits for part in parts]),
            list(chain.from_iterable(part.counts for part in parts)),
            np.concatenate(vectors) if vectors else None,
        )

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(sum, self.counts), initial=0))

    def select(self, rows: Sequence[int]) -> Self:
        """Returns the scores of those requests, which are in rising order and have one state each."""
        if len(rows) == len(self):
            return self
        logits = np.concatenate([self.logits[self._starts[row] : self._starts[row + 1]] for row in rows])
        vectors = None if self.vectors is None else self.vectors.take(rows, 0)
        return type(self)(logits, [self.counts[row] for row in rows], vectors)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, row: int) -> list[np.ndarray]:
        row = range(len(self))[row]
        starts = accumulate(self.counts[row], initial=self._starts[row])
        return [self.logits[start:end] for start, end in pairwise(starts)]

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        return map(self.__getitem__, range(len(self)))
