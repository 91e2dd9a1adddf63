"""Parquet, and the Arrow files that Hugging Face's `save_to_disk` writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from branchwise.errors import InputError, error_prefix
from branchwise.rows.row import Row, Wanted, typed_row
from branchwise.rows.source import Layout
from branchwise_pipelines.tables.files import DataFile

_PARQUET_BATCH = 1024
_OUT_OF_RANGE = (OverflowError, ValueError, pyarrow.ArrowException)


@contextmanager
def _opened(file: DataFile, layout: Layout) -> Iterator[tuple[pyarrow.Schema, Any]]:
    """Yields the file's schema, and a function from columns to batches of them."""
    with file.seekable() as handle:
        if (layout.format or file.format) == "arrow":
            stream = pyarrow.ipc.open_stream(handle)
            yield stream.schema, lambda columns: (batch.select(columns) for batch in stream)
        else:
            table = pyarrow.parquet.ParquetFile(handle, buffer_size=2**20, pre_buffer=False)
            yield (
                table.schema_arrow,
                lambda columns: table.iter_batches(_PARQUET_BATCH, columns=columns, use_threads=False),
            )


def _value(scalar: pyarrow.Scalar) -> Any:
    try:
        return scalar.as_py(maps_as_pydicts="lossy")
    except _OUT_OF_RANGE:
        return InputError(f"a {scalar.type} that is out of range")


def _values(column: pyarrow.Array) -> list[Any]:
    try:
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    except _OUT_OF_RANGE:
        return list(map(_value, column))


def columnar_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    with _opened(file, layout) as (schema, batches_of):
        with error_prefix(file.name):
            columns = wanted.select(schema.names)
        number = 0
        for batch in batches_of(columns):
            by_column = dict(zip(batch.schema.names, map(_values, batch.columns), strict=True))
            for row in range(len(batch)):
                number += 1
                yield typed_row(number, {name: values[row] for name, values in by_column.items()}, wanted)


def class_names(file: DataFile, layout: Layout) -> dict[str, list[str]]:
    """Returns by column the names that a Hugging Face file gives to labels that it stores as positions."""
    names = {}
    with _opened(file, layout) as (schema, _), suppress(AttributeError, KeyError, TypeError, ValueError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if item.get("names"):
                names[column] = list(map(str, item["names"]))
    return names
