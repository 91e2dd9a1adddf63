"""Inputs as chunks of rows, which any process can take. It imports no Ray.

A chunk is one Arrow row that holds its rows as JSON text. As structs they would lose their keys' order, and
could not differ in shape.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, starmap
from typing import NamedTuple

import pyarrow

from branchwise.rows.row import Row
from branchwise_pipelines.tables.inputs import Input

CHUNK_BYTES = 2**20
# Starting to write JSON costs more than a short row does.
_ROWS_A_DUMP = 32

IsDone = Callable[[int, int], bool]
"""Whether an input's chunk is to be left out, given the input's index and the chunk's number."""


class Chunk(NamedTuple):
    """Consecutive rows of one input, with the input's index and the chunk's number within it."""

    input: int
    number: int
    rows: list[Row]


def _batched(rows: Iterator[Row], max_rows: int) -> Iterator[str]:
    """Yields chunks as JSON text. Their bounds depend on the rows alone, so a scoring job can resume."""
    batch: list[str] = []
    size = count = 0
    while step := list(islice(rows, min(_ROWS_A_DUMP, max_rows - count))):
        # The flag is left out where it is false, so that a stored scoring job finds its chunks again.
        fields = [row if row.may_hide_rows else row[:3] for row in step]
        parts = [(json.dumps(fields)[1:-1], len(fields))]
        if size + len(parts[0][0]) >= CHUNK_BYTES:
            parts = [(json.dumps(row), 1) for row in fields]
        for text, num_rows in parts:
            batch.append(text)
            size += len(text) - len(", ") * (num_rows - 1)
            count += num_rows
            if count == max_rows or size >= CHUNK_BYTES:
                yield ",".join(batch)
                batch = []
                size = count = 0
    if batch:
        yield ",".join(batch)


def list_chunks(
    inputs: Sequence[Input], chosen: Iterable[int], max_rows: int, is_done: IsDone | None = None
) -> Iterator[pyarrow.Table]:
    for index in chosen:
        for number, rows in enumerate(_batched(inputs[index].rows(), max_rows)):
            if not (is_done and is_done(index, number)):
                yield pyarrow.table({"input": [index], "number": [number], "rows": [f"[{rows}]"]})


def parse_chunks(batch: pyarrow.Table) -> Iterator[Chunk]:
    for chunk in batch.to_pylist():
        yield Chunk(chunk["input"], chunk["number"], list(starmap(Row, json.loads(chunk["rows"]))))
