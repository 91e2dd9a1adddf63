"""Telling a table's header from a title above it, and naming the cells of the rows below."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from branchwise.errors import located
from branchwise_pipelines.columns import MissingColumnError, find, fold, prefixes
from branchwise_pipelines.reading.row import Wanted

SEARCH_LINES = 50
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}")

Cells = Sequence[str]


def reach(cells: Cells) -> int:
    """The number of cells up to the last that holds something."""
    return max((number for number, text in enumerate(cells, start=1) if text.strip()), default=0)


def count_named(cells: Cells, columns: Sequence[str]) -> int:
    names = set(map(fold, cells))
    return sum(not names.isdisjoint(map(fold, prefixes(column))) for column in columns)


def first_full_row(rows: Sequence[Cells]) -> int:
    """Where the recipe names no column: the first row that is as wide as the table, and is no title."""
    reaches = [reach(cells) for cells in rows]
    counts = Counter(filter(None, reaches))
    usual = max(counts, key=lambda width: (counts[width], width))
    full = [number for number, width in enumerate(reaches) if width >= usual]
    for number, following in pairwise(full):
        cells = rows[number][:usual]
        is_dated = any(map(_DATE.search, cells)) and not any(map(_DATE.search, rows[following]))
        is_prose = any(text.startswith(" ") or text.endswith(":") or not text for text in cells)
        if not (is_dated or (is_prose and following > number + 1)):
            return number
    return full[0]


class Header:
    def __init__(self, cells: Cells, wanted: Wanted, place: str) -> None:
        self.width, self.length = reach(cells), len(cells)
        self._folded = [fold(text) for text in cells[: self.width]]
        names = [text.strip() or f"column {n}" for n, text in enumerate(cells[: self.width], start=1)]
        repeats = Counter(names)
        distinct = [f"{name} {n}" if repeats[name] > 1 else name for n, name in enumerate(names, start=1)]
        with located(place):
            for column in wanted.columns:
                with suppress(MissingColumnError):
                    find(column, tuple(names))  # refuses a name that several have
            kept = set(wanted.among(distinct))
        self._indices = {name: index for index, name in enumerate(distinct) if name in kept}

    def holds_data(self, cells: Cells) -> bool:
        """Not an empty row, and not the header again, as where exports were joined."""
        is_repeat = len(cells) >= self.width and all(
            fold(text) == name for text, name in zip(cells, self._folded, strict=False)
        )
        return not is_repeat and any(map(str.strip, cells))

    def named(self, cells: Cells) -> dict[str, str]:
        return {name: cells[index].strip() for name, index in self._indices.items()}
