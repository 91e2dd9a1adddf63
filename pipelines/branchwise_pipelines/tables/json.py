"""JSON Lines and JSON arrays. Arrow's JSON reader would reorder options and retype values."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import ijson

from branchwise.contract.json import MAX_BODY_BYTES, load_json
from branchwise.errors import InputError, first_line
from branchwise.rows.columns import get_text
from branchwise.rows.row import Row, Wanted, typed_row
from branchwise.rows.source import Layout
from branchwise_pipelines.tables.files import DataFile


def _rows(documents: Iterable[tuple[int, Any]], layout: Layout, wanted: Wanted) -> Iterator[Row]:
    """Yields rows. An array's items are named by `columns`, the array at `header_line`, or position."""
    names = layout.columns
    for line, document in documents:
        if isinstance(document, InputError):
            yield Row(line, {}, f"{document}. Put one JSON object on each line, or set `format: json`.")
        elif isinstance(document, dict):
            yield typed_row(line, document, wanted, float)
        elif not isinstance(document, list):
            yield Row(line, {}, "not a JSON object or array.")
        elif line <= (layout.header_line or 0):
            names = list(map(get_text, document))
        elif names and len(document) != len(names):
            yield Row(line, {}, f"the array has {len(document)} items, for {len(names)} columns.")
        else:
            keys = names or map(str, range(len(document)))
            yield typed_row(line, dict(zip(keys, document, strict=True)), wanted, float)


def _lines(file: DataFile, layout: Layout) -> Iterator[tuple[int, Any]]:
    with file.text(layout.encoding) as text:
        for line, content in enumerate(text, start=1):
            content = content.removeprefix("\ufeff")  # each of several joined files has a mark
            if content.strip():
                try:
                    document = load_json(content)
                except InputError as error:
                    document = error
                yield line, document


def _items(file: DataFile, layout: Layout, prefix: str) -> Iterator[tuple[int, Any]]:
    number = 0
    try:
        with file.text(layout.encoding) as text:
            # The parser wants bytes, and no more than it asks for.
            utf8 = SimpleNamespace(read=lambda size: text.read(size // 4).encode())
            for number, document in enumerate(ijson.items(utf8, prefix, multiple_values=True), start=1):
                yield number, document
    except ijson.JSONError as error:
        raise InputError(
            f"{file.name} is not valid JSON after {number} rows: {first_line(error).rstrip('.')}. Look for a "
            "NaN, a comment or a trailing comma."
        ) from None
    if layout.rows_at and not number:
        key = prefix.removesuffix(".item")
        raise InputError(f"{file.name} has no rows under {key!r}. Correct the source's `rows_at`.")


def json_lines_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    return _rows(_lines(file, layout), layout, wanted)


def json_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    """Yields the rows of an array, of arrays under `rows_at`, or of a warehouse's objects one by one."""
    with file.text(layout.encoding) as text:
        start = text.read(4096).lstrip()
        if not start:
            return
        is_array = start.startswith("[")
        is_lines = False
        if not (is_array or layout.rows_at):
            with suppress(InputError):
                start += text.readline(MAX_BODY_BYTES)
                is_lines = bool(load_json(start.partition("\n")[0]))
    if is_lines:
        yield from json_lines_rows(file, layout, wanted)
        return
    for prefix in [f"{key}.item" for key in layout.row_keys] or ["item" if is_array else ""]:
        yield from _rows(_items(file, layout, prefix), layout, wanted)
