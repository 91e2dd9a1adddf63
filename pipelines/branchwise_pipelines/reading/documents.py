"""JSON Lines, JSON arrays and Parquet. Arrow's JSON reader would reorder options and retype values."""

from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import ijson
import pyarrow.parquet

from branchwise.contract.content import MAX_BODY_BYTES, load_json
from branchwise.errors import InputError, located
from branchwise_pipelines.reading.files import DataFile
from branchwise_pipelines.reading.row import Row, Wanted, typed_row
from branchwise_pipelines.source import Layout

_PARQUET_BATCH = 1024


def _object_row(line: int, document: Any) -> Row:
    return (
        typed_row(line, document, float)
        if isinstance(document, dict)
        else Row(line, {}, "not a JSON object.")
    )


def json_lines_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    with file.text(layout.encoding) as text:
        for line, content in enumerate(text, start=1):
            if content.strip():
                try:
                    row = _object_row(line, load_json(content))
                except InputError as error:
                    row = Row(line, {}, f"{error}. Put one JSON object on each line, or set `format: json`.")
                yield row


def json_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    """An array, an array under `rows_at`, or objects one after another, as warehouses write them."""
    with file.text(layout.encoding) as text:
        start = text.read(4096).lstrip()
        if not start:
            return
        is_array, is_lines = start.startswith("["), False
        if not (is_array or layout.rows_at):
            with suppress(InputError):
                is_lines = bool(load_json((start + text.readline(MAX_BODY_BYTES)).partition("\n")[0]))
    if is_lines:
        yield from json_lines_rows(file, layout, wanted)
        return
    prefix, number = f"{layout.rows_at}.item" if layout.rows_at else "item" if is_array else "", 0
    try:
        with file.text(layout.encoding) as text:
            # The parser wants bytes, and no more than it asks for.
            utf8 = SimpleNamespace(read=lambda size: text.read(size // 4).encode())
            for number, document in enumerate(ijson.items(utf8, prefix, multiple_values=True), start=1):
                yield _object_row(number, document)
    except ijson.JSONError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise InputError(
            f"{file.name} is not valid JSON after {number} rows: {reason}. Look for a NaN, a comment or a "
            "trailing comma."
        ) from None
    if layout.rows_at and not number:
        raise InputError(f"{file.name} has no rows under {layout.rows_at!r}. Correct the source's `rows_at`.")


def parquet_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    with file.seekable() as handle:
        table = pyarrow.parquet.ParquetFile(handle, buffer_size=2**20, pre_buffer=False)
        with located(file.name):
            columns = wanted.among(table.schema_arrow.names)
        batches = table.iter_batches(_PARQUET_BATCH, columns=columns, use_threads=False)
        rows = (values for batch in batches for values in batch.to_pylist(maps_as_pydicts="lossy"))
        for number, values in enumerate(rows, start=1):
            yield typed_row(number, values)
