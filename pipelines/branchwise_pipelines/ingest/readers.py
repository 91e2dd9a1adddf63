"""Reading the named columns of CSV, TSV and JSON Lines files, row by row, with line numbers."""

import csv
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from branchwise.contract.content import MAX_BODY_BYTES
from branchwise.datasets import json_lines, open_text
from branchwise.errors import InputError, suggest
from branchwise_pipelines.recipe import Source

Row = tuple[int, dict[str, Any]]

JSON_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 50


def fold(name: str) -> str:
    """The form in which column names and labels are compared."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold().removesuffix(".")


def read_rows(path: Path, source: Source, columns: Sequence[str]) -> Iterator[Row]:
    if path.suffix.lower() in JSON_SUFFIXES:
        return _json_rows(path, source, columns)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _table_rows(path, source, columns)
    raise InputError(f"Cannot read {path}: its name must end in {', '.join(TABLE_SUFFIXES + JSON_SUFFIXES)}.")


def _find(column: str, names: Sequence[str], place: str) -> int:
    matches = [i for i, name in enumerate(names) if name == column] or [
        i for i, name in enumerate(names) if fold(name) == fold(column)
    ]
    if len(matches) > 1:
        raise InputError(f"{place}: {len(matches)} columns are named {column!r}. Rename all but one.")
    if not matches:
        raise InputError(f"{place}: there is no column {column!r}. {suggest(column, names)}")
    return matches[0]


def _json_rows(path: Path, source: Source, columns: Sequence[str]) -> Iterator[Row]:
    for line, document in json_lines(path, source.encoding):
        place = f"{path}, line {line}"
        if not isinstance(document, dict):
            raise InputError(f"{place}: not a JSON object. Put one object on each line.")
        names = list(document)
        yield line, {column: document[names[_find(column, names, place)]] for column in columns}


def _find_header(path: Path, lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The recipe names the columns, so the header is the first line that some separator splits into them."""
    wanted = {fold(column) for column in columns}
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines, start=1)
        for separator in SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise InputError(f"{path} is empty. It needs a header that names {', '.join(map(repr, columns))}.")
    best = max(candidates, key=lambda candidate: len(wanted & set(map(fold, candidate[2]))))
    if wanted.isdisjoint(map(fold, best[2])):
        raise InputError(
            f"{path}: none of the first {HEADER_SEARCH_LINES} lines is a header with the columns "
            f"{', '.join(map(repr, columns))}. It starts with {lines[candidates[0][0] - 1].strip()[:80]!r}. "
            "Add a header, or correct `state` and `label` in the recipe."
        )
    return best


def _table_rows(path: Path, source: Source, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_BODY_BYTES)
    with open_text(path, source.encoding) as file:
        first_lines = list(islice(file, HEADER_SEARCH_LINES))
    header_line, separator, header = _find_header(path, first_lines, columns)
    indices = {column: _find(column, header, f"{path}, line {header_line}") for column in columns}
    width = max(index for index, name in enumerate(header) if name.strip()) + 1

    with open_text(path, source.encoding) as file:
        reader = csv.reader(
            islice(file, header_line, None),
            delimiter=separator,
            quoting=csv.QUOTE_NONE if source.quotes is False else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=True,
        )
        line, row_length = header_line + 1, 0
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and list(map(fold, cells)) != list(map(fold, header)):
                    row_length = row_length or len(cells)
                    _check_shape(cells, width, row_length, separator, source)
                    yield line, {name: cells[i].strip() for name, i in indices.items()}
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quoted field is broken ({error}). Mend its quotes or, if quotes "
                "in this file are plain text, set the source's `quotes: false`."
            ) from None
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None


def _check_shape(cells: Sequence[str], width: int, row_length: int, separator: str, source: Source) -> None:
    """Rows may end in empty fields past the header's `width`, but only if they all do."""
    fits_header = len(cells) >= width and not any(cell.strip() for cell in cells[width:])
    if not fits_header or len(cells) != row_length:
        expected = f"the first row has {row_length}" if fits_header else f"the header has {width}"
        raise InputError(
            f"the row has {len(cells)} fields, and {expected}. "
            f"Complete or remove the row, and put quotes around text that holds {separator!r}."
        )
    # Where quotes are left unescaped, two of them swallow the rows between.
    lines = [line for line in separator.join(cells).split("\n") if line.strip()]
    look_like_rows = len(lines) > 1 and all(line.count(separator) == len(cells) - 1 for line in lines)
    is_just_prose = separator == "," and sum(cell.count(",") for cell in cells) == 1
    if source.quotes is None and look_like_rows and not is_just_prose:
        raise InputError(
            "a quoted field runs over what look like further rows. Set the source's `quotes: false` if "
            "quotes in this file are plain text, or `quotes: true` if they are not."
        )
