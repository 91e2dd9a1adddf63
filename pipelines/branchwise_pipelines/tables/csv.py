"""CSV, TSV and their kin."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from branchwise.contract.json import MAX_BODY_BYTES
from branchwise.errors import InputError
from branchwise.rows.row import Row, Wanted
from branchwise.rows.source import Layout
from branchwise_pipelines.tables.files import ARFF_ADVICE, DataFile
from branchwise_pipelines.tables.header import SEARCH_LINES, Cells, Header, count_named, first_full_row
from branchwise_pipelines.tables.quotes import QuoteWatch, valid_rows

SEPARATORS = ",\t;|"
# A table of one column has no separator, so a comma in its text is just text.
_NO_SEPARATOR = "\x1f"
_SEARCHED_CHARACTERS = 1_000_000
_ARFF = re.compile(r"\s*@relation\s.*\n\s*@attribute\s", re.IGNORECASE)


def _reader(lines: Any, separator: str, layout: Layout, **options: Any) -> Any:
    quoting: Any = csv.QUOTE_NONE if layout.quotes is False else csv.QUOTE_MINIMAL
    options.setdefault("skipinitialspace", True)
    return csv.reader(lines, delimiter=separator, quoting=quoting, **options)


def _head(text: Iterator[str], layout: Layout) -> list[str]:
    """Returns the first lines, and enough further ones to close a quoted field."""
    head = list(islice(text, SEARCH_LINES + (layout.header_line or 0)))
    quotes = sum(line.count('"') for line in head)
    while quotes % 2 and len(head) < 100 * SEARCH_LINES and (line := next(text, "")):
        head.append(line)
        quotes += line.count('"')
    return head


def _likeliest_separator(head: Sequence[str], layout: Layout) -> str:
    """Returns the separator that gives most rows one width, and leaves no quote inside a bare field."""

    def fitness(separator: str) -> tuple[float, bool, int]:
        widths = [len(cells) for cells in _reader(head, separator, layout) if "".join(cells).strip()]
        counts = Counter(width for width in widths if width > 1)
        usual = max(counts, key=lambda width: (counts[width], width), default=1)
        is_regular = bool(valid_rows(separator).fullmatch("".join(head)))
        return counts[usual] / max(1, len(widths)), is_regular, usual

    fitnesses = {separator: fitness(separator) for separator in SEPARATORS}
    best = max(fitnesses, key=fitnesses.__getitem__)
    return best if fitnesses[best][0] >= 0.5 else ","


def _find_header(name: str, head: Sequence[str], layout: Layout, wanted: Wanted) -> tuple[str, Cells, int]:
    """Returns the separator, the header's cells, and the number of lines before the data."""
    separators = layout.separator or SEPARATORS
    if columns := layout.columns:
        fits = {
            separator: sum(len(cells) == len(columns) for cells in _reader(head, separator, layout))
            for separator in separators
        }
        return max(separators, key=fits.__getitem__), columns, 0

    def pick_best(starts: Iterable[int], separators: str) -> tuple[str, Cells, int]:
        candidates: list[tuple[str, Cells, int]] = []
        for start in starts:
            for separator in separators:
                reader = _reader(head[start:], separator, layout)
                candidates.append((separator, next(reader, []), start + reader.line_num))
        return max(candidates, key=lambda candidate: count_named(candidate[1], wanted.landmarks))

    starts = [layout.header_line - 1] if layout.header_line else list(range(min(len(head), SEARCH_LINES)))
    if wanted.landmarks:
        best = pick_best(starts, separators)
        if count_named(best[1], wanted.columns or wanted.likely):
            return best
    if wanted.columns:
        where = f"line {layout.header_line} is not" if layout.header_line else "none of the first lines is"
        raise InputError(
            f"{name}: {where} a header with the columns {', '.join(map(repr, wanted.columns))}. It starts "
            f"with {next(filter(str.strip, head)).strip()[:80]!r}. Correct those names, or set the source's "
            "`columns` if it has no header, or its `header_line` or `separator`."
        )
    separator = layout.separator or _likeliest_separator(head[starts[0] :], layout)
    if not layout.header_line:
        reader = _reader(head, separator, layout, skipinitialspace=False)
        ends, rows = zip(*((reader.line_num, cells) for cells in reader), strict=True)
        row_starts = [0, *ends]
        starts = [row_starts[first_full_row(rows)]]
    return pick_best(starts, separator)


class _Records:
    """A file's rows, each with its first line and its text as written."""

    def __init__(self, lines: Iterable[str], first_line: int, separator: str, layout: Layout) -> None:
        self.line = first_line
        self._written: list[str] = []
        self._reader = _reader(self._noted(lines), separator, layout, strict=True)

    def _noted(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            # Each of several joined files may start with a byte-order mark.
            self._written.append(line if self._written else line.removeprefix("\ufeff"))
            yield self._written[-1]

    def __iter__(self) -> Iterator[tuple[tuple[int, str], Cells]]:
        for cells in self._reader:
            yield (self.line, "".join(self._written)), cells
            self.line += len(self._written)
            self._written = []


def delimited_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    csv.field_size_limit(MAX_BODY_BYTES)
    with file.text(layout.encoding) as text:
        head = _head(text, layout)
        if not "".join(head).strip(f'{SEPARATORS}" \n'):
            return
        searched = [line[:_SEARCHED_CHARACTERS] for line in head]
        if _ARFF.match("".join(line for line in searched if line.strip() and not line.startswith("%"))):
            raise InputError(f"{file.name} {ARFF_ADVICE}")
        try:
            separator, names, skipped = _find_header(file.name, searched, layout, wanted)
        except csv.Error as error:
            raise _unreadable(file.name, error) from None
        if len(names) == 1:
            separator = _NO_SEPARATOR
        header = Header(names, wanted, f"{file.name}, line {skipped}" if skipped else file.name)
        records = _Records(chain(head[skipped:], text), skipped + 1, separator, layout)
        watch = QuoteWatch(file.name, separator, f"{separator} " in head[max(0, skipped - 1)])
        first_length = 0
        try:
            for (line, written), cells in header.filter_data(records, layout):
                if separator == _NO_SEPARATOR:
                    cells = [separator.join(cells)]
                fits = len(cells) >= header.width and not "".join(cells[header.width :]).strip()
                # Rows may end in more empty fields than the header does, but only if they all do.
                if fits and not first_length:
                    first_length = len(cells)
                fits = fits and len(cells) in (header.width, header.length, first_length)
                is_suspect = layout.quotes is None and watch.is_first_suspect(line, written, cells, fits)
                if fits:
                    yield Row(line, header.named(cells), may_hide_rows=is_suspect)
                else:
                    yield _misfit(line, cells, header, separator)
        except csv.Error as error:
            raise _unreadable(f"{file.name}, line {records.line}", error) from None


def _unreadable(place: str, error: csv.Error) -> InputError:
    if "field limit" in str(error):
        return InputError(
            f"{place}: a cell has over {MAX_BODY_BYTES:,} characters. Shorten it, or close its opening quote."
        )
    return InputError(
        f"{place}: a quoted field is broken ({error}). Mend its quotes or set the source's `quotes: false` "
        "if quotes in this file are plain text."
    )


def _misfit(line: int, cells: Cells, header: Header, separator: str) -> Row:
    fields = "fields" if len(cells) > 1 else "field"
    fault = (
        f"the row has {len(cells)} {fields}, and the table has {header.width} columns. "
        f"Complete or remove the row, and put quotes around text that holds {separator!r}."
    )
    return Row(line, {}, fault)
