"""The order in which training meets its rows: an endless run of shuffled epochs."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from branchwise_pipelines.source import Source


def every_row_in_turn(num_rows: int, *key: int) -> Iterator[int]:
    for epoch in count():
        yield from np.random.default_rng([*key, epoch]).permutation(num_rows).tolist()


def row_order(source_of_row: np.ndarray, sources: Sequence[Source], seed: int) -> Iterator[int]:
    """With shares, each draw goes to the source furthest behind its own, and takes that source's next row.

    So any stretch holds the mixture, a small source repeats, and a large one skips no row for good.
    """
    if sources[0].share is None:
        yield from every_row_in_turn(len(source_of_row), seed)
    present = np.unique(source_of_row).tolist()
    rows = [np.flatnonzero(source_of_row == number) for number in present]
    orders = [
        every_row_in_turn(len(own), seed, number + 1) for number, own in zip(present, rows, strict=True)
    ]
    shares, drawn = np.array([sources[number].share for number in present]), np.zeros(len(present))
    while True:
        behind = int(np.argmin((drawn + 0.5) / shares))
        drawn[behind] += 1
        yield int(rows[behind][next(orders[behind])])


def with_replay(new: Iterator[int], old: Iterator[int], share: float) -> Iterator[int]:
    """That share of any stretch comes from `old`."""
    for draw in count():
        yield next(old if int((draw + 1) * share) > int(draw * share) else new)
