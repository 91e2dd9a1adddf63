"""Telling a table's header from a title above it, and naming the cells of the rows below."""

from collections import Counter
from collections.abc import Sequence

from branchwise.datasets import located
from branchwise_pipelines.columns import fold, prefixes
from branchwise_pipelines.reading.row import Wanted

SEARCH_LINES = 50

Cells = Sequence[str]


def reach(cells: Cells) -> int:
    """The number of cells up to the last that holds something."""
    return max((number for number, text in enumerate(cells, start=1) if text.strip()), default=0)


def count_named(cells: Cells, columns: Sequence[str]) -> int:
    names = set(map(fold, cells))
    return sum(not names.isdisjoint(map(fold, prefixes(column))) for column in columns)


def first_full_row(rows: Sequence[Cells]) -> int:
    """Where the recipe names no column: a title is narrower than the table, or has a gap below it."""
    reaches = [reach(cells) for cells in rows]
    counts = Counter(filter(None, reaches))
    usual = max(counts, key=lambda width: (counts[width], width))
    full = [number for number, width in enumerate(reaches) if width >= usual]
    is_set_apart = len(full) > 2 and reaches[full[0] + 1] == 0 and full[2] == full[1] + 1
    # A header with a gap below it has a name in every cell, and no spaces after its separators.
    is_prose = any(text.startswith(" ") for text in rows[full[0]][1:]) or not all(rows[full[0]][:usual])
    return full[1] if is_set_apart and is_prose else full[0]


class Header:
    def __init__(self, cells: Cells, wanted: Wanted, place: str) -> None:
        self.width, self.length = reach(cells), len(cells)
        self._folded = [fold(text) for text in cells[: self.width]]
        names = [text.strip() or f"column {n}" for n, text in enumerate(cells[: self.width], start=1)]
        with located(place):
            kept = set(wanted.among(names))
        self._indices: dict[str, int] = {}
        for index, name in enumerate(names):
            if name in kept:
                self._indices[f"{name} {index + 1}" if name in self._indices else name] = index

    def holds_data(self, cells: Cells) -> bool:
        """Not an empty row, and not the header again, as where exports were joined."""
        is_repeat = len(cells) >= self.width and all(
            fold(text) == name for text, name in zip(cells, self._folded, strict=False)
        )
        return not is_repeat and any(map(str.strip, cells))

    def named(self, cells: Cells) -> dict[str, str]:
        return {name: cells[index].strip() for name, index in self._indices.items()}
