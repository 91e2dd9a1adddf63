"""Printing JSON, tables and fields, and any result that has no way of its own."""

import json
import os
from collections.abc import Container, Mapping, Sequence
from functools import singledispatch
from typing import Any

import click

from branchwise.cluster import session
from branchwise.contract.results import Measured, Result
from branchwise.lifecycle.results.versions import Promotion
from branchwise_pipelines.doctor import Diagnosis


def print_json(document: Any) -> None:
    if session.JOB_VARIABLE in os.environ:
        click.echo(f"\n{session.RESULT_MARK}{json.dumps(document)}")
    else:
        click.echo(json.dumps(document, indent=2, ensure_ascii=False))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.4f}"
    return "" if value is None else _printable(str(value))


def _printable(text: str) -> str:
    """Returns the text escaped, since users' text must not break a line or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def print_table(rows: Sequence[Sequence[Any]]) -> None:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_lines(lines: Sequence[str]) -> None:
    for line in lines:
        click.echo(_printable(line))


def name_accuracy(result: Measured) -> str:
    return "agreement" if result.agreement_with else "accuracy"


def span(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else ""


def print_fields(fields: Mapping[str, Any], without: Container[str] = ()) -> None:
    """Prints a line for each field that has a value. A mapping's items count as fields."""
    rows: list[tuple[str, Any]] = []
    for key, value in fields.items():
        if value not in (None, []) and key not in without:
            rows += value.items() if isinstance(value, dict) else [(key, value)]
    print_table(rows)


def show(result: Result, as_json: bool) -> None:
    if as_json:
        print_json(result.dump())
    else:
        print_result(result)


@singledispatch
def print_result(result: Result) -> None:
    """Prints a result for a person. One that needs more than its fields registers its own way."""
    print_fields(result.dump())


@print_result.register
def _promotion(result: Promotion) -> None:
    print_fields({"model": result.model, "alias": result.alias} | result.dump(), without={"rules", "notes"})


@print_result.register
def _diagnosis(result: Diagnosis) -> None:
    verdicts = {True: "ok", False: "FAIL"}
    print_table([(row.node, row.check, verdicts[row.passed], row.detail) for row in result.findings])
