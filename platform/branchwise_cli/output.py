"""Printing results, as JSON or for a person."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import click

from branchwise.datasets import is_uri
from branchwise.errors import InputError
from branchwise.model.spec import Precision

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
precision_option = click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    default="auto",
    help="Auto is bf16 on a GPU, else fp32.",
)

_METRICS = ("questions", "accuracy", "majority", "nll", "brier", "ece")


def local_folder(context: click.Context, option: click.Parameter, value: str | None) -> Path | None:
    if value and is_uri(value):
        raise click.BadParameter("give a path. Data can be read from a URI, but not written to one.")
    return Path(value).expanduser().resolve() if value is not None else None


@contextmanager
def keys_as_arguments() -> Iterator[None]:
    """A reader's message names a key of the source, which a command with no recipe takes as an argument."""
    try:
        yield
    except InputError as error:
        if "source's" not in str(error):
            raise
        raise InputError(f"{error} Here, give it as KEY=VALUE after the file.") from None


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, ensure_ascii=False))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:.4f}" if isinstance(value, float) else "" if value is None else str(value)


def print_table(rows: Sequence[Sequence[Any]]) -> None:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def report(result: Mapping[str, Any], as_json: bool) -> None:
    """The plain fields, then a table of metrics where the result has them."""
    if as_json:
        return print_json(result)
    fields: list[tuple[str, Any]] = []
    for key, value in result.items():
        if key not in (*_METRICS, "bins", "tasks", "types", "turns"):
            fields += value.items() if isinstance(value, dict) else [(key, value)]
    print_table(fields)
    if "tasks" in result:
        groups = [("all", result)]
        for kind in ("tasks", "types"):
            groups += result[kind].items() if len(result[kind]) > 1 else ()
        groups += [(f"turn {turn}", group) for turn, group in result.get("turns", {}).items()]
        click.echo()
        print_table([("", *_METRICS), *((name, *(group[key] for key in _METRICS)) for name, group in groups)])
    return None
