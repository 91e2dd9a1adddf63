"""Mistakes that no single row shows. Rows leave clues, and a source's are judged together."""

from collections.abc import Iterator
from typing import Literal

from branchwise_pipelines.source import Source

Kind = Literal["column", "decimal comma", "point before three digits", "position", "lowest level"]
Clues = set[tuple[Kind, str]]
"""Each is something that was seen, with the column it was seen in."""


def doubts(source: Source, clues: Clues) -> Iterator[str]:
    for column in source.sparse_columns:
        if ("column", column) not in clues:
            yield f"no row has the column {column!r}. Check its spelling."
    if any(kind == "decimal comma" for kind, _ in clues):
        for column in sorted(column for kind, column in clues if kind == "point before three digits"):
            yield (
                f"column {column!r} has numbers like 1.200 beside decimal commas. Set the source's "
                '`decimal` to "," if the point marks thousands.'
            )
    for column in sorted(column for kind, column in clues if kind == "position"):
        if ("lowest level", column) not in clues:
            yield (
                f"column {column!r} gives levels by number but never as 0, so they may count from 1. Set the "
                "question's `positions_from` to 0 or 1."
            )
