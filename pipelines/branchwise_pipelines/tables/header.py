"""Telling a table's header from a title above it, and naming the cells of the rows below."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise, takewhile
from typing import TypeVar

from branchwise.errors import error_prefix
from branchwise.rows.columns import MissingColumnError, find, fold, prefixes, trimmed
from branchwise.rows.row import Wanted
from branchwise.rows.source import Layout
from branchwise_pipelines.tables.files import warn_once
from branchwise_pipelines.tables.subheaders import count_subheaders

SEARCH_LINES = 50
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}")
_TOTAL = re.compile(
    r"((grand |sub-? ?)?totals?|sum|summe|gesamt(summe|ergebnis)?|totale|total général)\b"
    r"[ :]*([\d.,]+( \w+)?)?"
)
_FIGURE = re.compile(r"[-+$€£%.,' ]*+\d[-\d$€£%.,' ]*+")

Cells = Sequence[str]
Position = TypeVar("Position")


def reach(cells: Cells) -> int:
    """Returns the number of cells up to the last that holds something."""
    return max((number for number, text in enumerate(cells, start=1) if text.strip()), default=0)


def count_named(cells: Cells, columns: Sequence[str]) -> int:
    names = set(map(fold, cells))
    return sum(not names.isdisjoint(map(fold, prefixes(column))) for column in columns)


def first_full_row(rows: Sequence[Cells]) -> int:
    """Returns the likeliest header where no column is named: the first full row that is no title."""
    reaches = [reach(cells) for cells in rows]
    counts = Counter(filter(None, reaches))
    usual = max(counts, key=lambda width: (counts[width], width))
    full = [number for number, width in enumerate(reaches) if width >= usual]
    if full[0] and _is_completed_by(rows[full[0] - 1], rows[full[0] :]):
        return full[0] - 1
    for number, following in pairwise(full):
        cells = rows[number][:usual]
        is_dated = any(map(_DATE.search, cells)) and not any(map(_DATE.search, rows[following]))
        is_prose = any(text.startswith(" ") or text.endswith(":") or not text for text in cells)
        is_title = is_dated or (is_prose and following > number + 1)
        if not (is_title or _groups_columns(cells, rows[following], rows[following + 1 :])):
            return number
    return full[0]


def _is_completed_by(cells: Cells, below: Sequence[Cells]) -> bool:
    """Whether `cells` are a header whose last name spans columns, which its next row tells apart."""
    named_here = sum(
        bool(upper.strip()) and not lower.strip() for upper, lower in zip(cells, below[0], strict=False)
    )
    return named_here > 1 and count_subheaders(cells, below[:SEARCH_LINES]) > 0


def _groups_columns(cells: Cells, following: Cells, below: Sequence[Cells]) -> bool:
    """Whether `cells` are the upper row of a header of two, whose names each span several columns."""

    def is_a_name(text: str) -> bool:
        return 0 < len(text.split()) <= 3 and not _FIGURE.fullmatch(text)

    spans = any(not text.strip() for text in cells) or any(left == right for left, right in pairwise(cells))
    names = following[: len(cells)]
    pairs = [(name, text) for row in below for name, text in zip(names, row, strict=False) if text.strip()]
    return (
        spans
        and all(map(is_a_name, names))
        and not any(name == text for name, text in pairs)
        and not all(is_a_name(text) for _, text in pairs)
    )


def _is_totals(cells: Cells) -> bool:
    filled = filter(str.strip, cells)
    first = next(filled)
    is_so_named = len(cells) > 1 and len(first) < 40 and bool(_TOTAL.fullmatch(fold(first)))
    return is_so_named and all(map(_FIGURE.fullmatch, filled))


class Header:
    def __init__(self, cells: Cells, wanted: Wanted, place: str) -> None:
        self._cells = cells
        self._wanted = wanted
        self._place = place
        self.length = len(cells)
        self._name_columns(reach(cells))

    def _name_columns(self, width: int) -> None:
        self.width = width
        self._folded = [fold(text) for text in self._cells[:width]]
        names = [trimmed(text) or f"column {number}" for number, text in enumerate(self._cells[:width], 1)]
        repeats = Counter(names)
        distinct = [
            f"{name} {number}" if repeats[name] > 1 else name for number, name in enumerate(names, start=1)
        ]
        with error_prefix(self._place):
            for column in self._wanted.columns:
                with suppress(MissingColumnError):
                    find(column, tuple(names))  # refuses a name that several have
            kept = set(self._wanted.select(distinct))
        self._indices = {name: index for index, name in enumerate(distinct) if name in kept}

    def _is_repeated_in(self, cells: Cells) -> bool:
        pairs = zip(cells, self._folded, strict=False)
        return len(cells) >= self.width and all(fold(text) == name for text, name in pairs)

    def _find_reordering(self, cells: Cells) -> list[int] | None:
        """Returns where each column is, if `cells` are a later export's header in another order."""
        if len(cells) < self.width or len(cells[0]) > 1000 or fold(cells[0]) not in self._folded:
            return None
        names = [fold(text) for text in cells[: self.width]]
        is_the_header = len(set(names)) == self.width and set(names) == set(self._folded)
        return [names.index(name) for name in self._folded] if is_the_header else None

    def _find_subheaders(self, head: Sequence[Cells], layout: Layout) -> Sequence[Cells]:
        """Returns the first rows that are a part of the header, and takes in columns that only they name."""
        if layout.columns or layout.header_rows:
            count = (layout.header_rows or 1) - 1
        else:
            body = list(takewhile(lambda cells: not self._is_repeated_in(cells), head))
            if count := count_subheaders(self._cells, body):
                warn_once(
                    f"{self._place}: the header has {count + 1} rows. If the last is data, set the source's "
                    "`header_rows`."
                )
        if count:
            self._name_columns(min(self.length, max(map(reach, [self._cells, *head[:count]]))))
        return head[:count]

    def filter_data(
        self, rows: Iterable[tuple[Position, Cells]], layout: Layout
    ) -> Iterator[tuple[Position, Cells]]:
        """Yields the rows, without empty ones, the header's further rows and repeats, or closing totals."""
        filled = (row for row in rows if any(map(str.strip, row[1])))
        head = list(islice(filled, SEARCH_LINES))
        subheaders = self._find_subheaders([cells for _, cells in head], layout)
        totals: list[tuple[Position, Cells]] = []
        order: list[int] | None = None
        for position, cells in chain(head, filled):
            if cells in subheaders:
                continue
            may_be_a_header = not self.width or fold(cells[0]) in self._folded
            if may_be_a_header and self._is_repeated_in(cells):
                totals = []
                order = None
            elif may_be_a_header and (reordered := self._find_reordering(cells)):
                totals = []
                order = reordered
            elif _is_totals(cells):
                totals.append((position, cells))
            else:
                yield from totals  # with rows after them, they were data
                totals = []
                if order and len(cells) >= self.width:
                    cells = [*(cells[index] for index in order), *cells[self.width :]]
                yield position, cells

    def named(self, cells: Cells) -> dict[str, str]:
        return {name: cells[index].strip() for name, index in self._indices.items()}
