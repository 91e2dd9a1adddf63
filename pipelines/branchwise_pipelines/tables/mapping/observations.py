"""Mistakes that no single row shows. Rows leave observations, and a source's are judged together."""

from collections.abc import Iterator

from branchwise.rows.source import Source
from branchwise.rows.values import Observations


def find_errors(source: Source, observations: Observations) -> Iterator[str]:
    for column in source.sparse_columns:
        if ("column", column) not in observations:
            yield f"no row has the column {column!r}. Check its spelling."
    if any(kind == "decimal comma" for kind, _ in observations):
        for column in sorted(column for kind, column in observations if kind == "point before three digits"):
            yield (
                f"column {column!r} has numbers like 1.200 beside decimal commas. Set the source's "
                '`decimal` to "," if the point marks thousands.'
            )
    for column in sorted(column for kind, column in observations if kind == "position"):
        if ("lowest level", column) not in observations:
            yield (
                f"column {column!r} gives levels by number but never as 0, so they may count from 1. Set the "
                "question's `positions_from` to 0 or 1."
            )


def about_quoted_rows(line: int | str) -> str:
    return (
        f"line {line} has a quoted field that runs over what look like further rows. It is read as "
        "one. Set `quotes: false` if the quotes are plain text, or `quotes: true` if they are not."
    )


def find_warnings(observations: Observations) -> Iterator[str]:
    """Yields a warning on each thing that may well be right, and so stops nothing."""
    for kind, seen_in in sorted(observations):
        if kind == "quoted rows":
            yield about_quoted_rows(seen_in)
        elif kind == "no" and ("yes", seen_in) not in observations:
            yield f"no row that was read has any of the `tags` or `positive` labels in column {seen_in!r}."
        elif kind == "positive inside a label":
            yield (
                f"column {seen_in!r} has labels that contain a positive one, and count as no. If they are "
                "several labels, set the question's `label_separator`."
            )
