"""CSV, TSV and their kin."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from branchwise.contract.content import MAX_BODY_BYTES
from branchwise.errors import InputError
from branchwise_pipelines.reading.files import DataFile
from branchwise_pipelines.reading.header import SEARCH_LINES, Cells, Header, count_named, first_full_row
from branchwise_pipelines.reading.row import Row, Wanted
from branchwise_pipelines.source import Layout

SEPARATORS = ",\t;|"
# A table of one column has no separator, so a comma in its text is just text.
_NO_SEPARATOR = "\x1f"
_SNIFFED_CHARACTERS = 30_000


def _reader(lines: Any, separator: str, layout: Layout, **options: Any) -> Any:
    quoting: Any = csv.QUOTE_NONE if layout.quotes is False else csv.QUOTE_MINIMAL
    options.setdefault("skipinitialspace", True)
    return csv.reader(lines, delimiter=separator, quoting=quoting, **options)


def _sniffed(head: Sequence[str]) -> str:
    import clevercsv

    sample = "".join(head)[:_SNIFFED_CHARACTERS].replace("\0", "")  # which the sniffer cannot read
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=list(SEPARATORS))
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _find_header(name: str, head: Sequence[str], layout: Layout, wanted: Wanted) -> tuple[str, Cells, int]:
    """The separator, the header's cells, and the number of lines before the data."""
    separators = layout.separator or SEPARATORS
    if columns := layout.columns:
        fits = {s: sum(len(cells) == len(columns) for cells in _reader(head, s, layout)) for s in separators}
        return max(separators, key=fits.__getitem__), columns, 0

    starts = [layout.header_line - 1] if layout.header_line else list(range(len(head)))
    if not wanted.columns:
        separators = layout.separator or _sniffed(head[starts[0] :])
        if not layout.header_line:
            reader = _reader(head, separators, layout, skipinitialspace=False)
            ends, rows = zip(*((reader.line_num, cells) for cells in reader), strict=True)
            starts = [(0, *ends)[first_full_row(rows)]]
    candidates: list[tuple[str, Cells, int]] = []
    for start in starts:
        for separator in separators:
            reader = _reader(head[start:], separator, layout)
            candidates.append((separator, next(reader, []), start + reader.line_num))
    best = max(candidates, key=lambda candidate: count_named(candidate[1], wanted.columns))
    if wanted.columns and not count_named(best[1], wanted.columns):
        where = f"line {layout.header_line} is not" if layout.header_line else "none of the first lines is"
        raise InputError(
            f"{name}: {where} a header with the columns {', '.join(map(repr, wanted.columns))}. It starts "
            f"with {next(filter(str.strip, head)).strip()[:80]!r}. Correct those names, or set the source's "
            "`columns` if it has no header, or its `header_line` or `separator`."
        )
    return best


def delimited_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    csv.field_size_limit(MAX_BODY_BYTES)
    line = 1
    try:
        with file.text(layout.encoding) as text:
            head = list(islice(text, SEARCH_LINES + (layout.header_line or 0)))
            if not "".join(head).strip(f'{SEPARATORS}" \n'):
                return
            separator, names, skipped = _find_header(file.name, head, layout, wanted)
            separator = _NO_SEPARATOR if len(names) == 1 else separator
            header = Header(names, wanted, f"{file.name}, line {skipped}" if skipped else file.name)
            reader = _reader(chain(head[skipped:], text), separator, layout, strict=True)
            line, first_length = skipped + 1, 0
            for cells in reader:
                if header.holds_data(cells):
                    fits = len(cells) >= header.width and not "".join(cells[header.width :]).strip()
                    # Rows may end in more empty fields than the header does, but only if they all do.
                    first_length = first_length or (len(cells) if fits else 0)
                    fits = fits and len(cells) in (header.width, header.length, first_length)
                    if layout.quotes is None and skipped + reader.line_num > line:
                        _check_swallows_no_rows(cells, fits, separator)
                    yield Row(line, header.named(cells)) if fits else _misfit(line, cells, header, separator)
                line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.name}, line {line}: a quoted field is broken ({error}). Mend its quotes or set the "
            "source's `quotes: false` if quotes in this file are plain text."
        ) from None


def _misfit(line: int, cells: Cells, header: Header, separator: str) -> Row:
    return Row(
        line,
        {},
        f"the row has {len(cells)} field{'s' * (len(cells) > 1)}, and the table has {header.width} columns. "
        f"Complete or remove the row, and put quotes around text that holds {separator!r}.",
    )


def _check_swallows_no_rows(cells: Cells, fits: bool, separator: str) -> None:
    """Where quotes are left unescaped, two of them swallow the rows between."""
    lines = [line for line in separator.join(cells).split("\n") if line.strip()]
    look_like_rows = len(lines) > 1 and all(line.count(separator) == len(cells) - 1 for line in lines)
    is_just_prose = len(cells) == 1 or (separator == "," and sum(cell.count(",") for cell in cells) == 1)
    if not fits or (look_like_rows and not is_just_prose):
        raise csv.Error("it runs over what look like further rows; if it should, set `quotes: true`")
