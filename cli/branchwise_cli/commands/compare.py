"""The command that sets two models side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from branchwise.lifecycle.results.comparison import ChangedAnswer, ModelComparison, PairedFigures
from branchwise.storage.location import Location
from branchwise_cli.options import PATH, GivenData, json_option, takes_data
from branchwise_cli.printing.basics import (
    name_accuracy,
    print_fields,
    print_lines,
    print_result,
    print_table,
    show,
)
from branchwise_pipelines.score import open_predictor
from branchwise_pipelines.tables.formulas import inert_csv

CHANGES_SHOWN = 10
_STATE_WIDTH = 70


def _new_csv(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path and (path.suffix.lower() != ".csv" or path.exists()):
        raise click.BadParameter("give the name of a new .csv file")
    return path


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@takes_data(required=False)
@click.option("--out", type=PATH, callback=_new_csv, help="A new CSV file for every changed answer.")
@json_option
def compare(first: str, second: str, data: GivenData, out: Path | None, as_json: bool) -> None:
    """Answer the same records with two models, and show the figures and the answers that changed.

    Of an ingested data set, the test split is used; with no DATA, the validation records of both.
    """
    from branchwise.lifecycle import compare
    from branchwise.lifecycle.menus import find_menus
    from branchwise.loading.resolve import fetch_model

    models = fetch_model(first), fetch_model(second)
    records = compare.choose_records(*models, data.labelled(second, taxonomy=find_menus(*models)))
    with open_predictor(len(records)) as predictor:
        result = compare.compare(*models, records, predictor)
    if out:
        columns = {
            name: [getattr(row, name) for row in result.changes] for name in ChangedAnswer.model_fields
        }
        Location.at(out).write_bytes(inert_csv(columns))
    show(result, as_json)


def _difference(figures: PairedFigures, metric: str) -> str:
    gap = getattr(figures.second, metric) - getattr(figures.first, metric)
    interval = figures.intervals.get(metric)
    return f"{gap:+.3f}" + (f" ({interval[0]:+.3f} to {interval[1]:+.3f})" if interval else "")


def _conclusion(result: ModelComparison) -> str:
    low, high = result.overall.intervals.get("accuracy", (0, 0))
    does = "agrees with the teacher" if result.agreement_with else "is right"
    if not result.changes:
        return "They give the same top answer to every question. Their actions are not compared."
    if low <= 0 <= high:
        return f"These records cannot tell which {does} more often."
    return f"{'B' if low > 0 else 'A'} {does} more often, by more than chance would explain."


@print_result.register
def _comparison(result: ModelComparison) -> None:
    right = name_accuracy(result)
    left_out = f"{result.trained_on:,} records that one of them trained on" if result.trained_on else None
    print_fields({"A": result.first, "B": result.model, "left out": left_out})
    print_lines(result.notes)
    parts = list(result.by_question.items())
    if len(parts) > 1:
        parts.append(("(all)", result.overall))
    rows: list[Sequence[Any]] = [
        ("question", "cases", f"{right} A", "B", "B - A (95%)", "log loss, B - A", "fixed", "broken")
    ]
    for name, figures in parts:
        sides = figures.first.accuracy, figures.second.accuracy
        gaps = _difference(figures, "accuracy"), _difference(figures, "nll")
        rows.append((name, figures.questions, *sides, *gaps, figures.fixed, figures.broken))
    click.echo()
    print_table(rows)
    if result.changes:
        rows = [("change", "question", "teacher" if result.agreement_with else "label", "A", "B", "state")]
        for row in result.changes[:CHANGES_SHOWN]:
            answers = f"{row.first} {row.first_probability:.2f}", f"{row.second} {row.second_probability:.2f}"
            state = row.state if len(row.state) <= _STATE_WIDTH else f"{row.state[:_STATE_WIDTH]}..."
            rows.append((row.change, row.question, row.label, *answers, state))
        click.echo()
        print_table(rows)
    if len(result.changes) > CHANGES_SHOWN:
        click.echo(f"These are {CHANGES_SHOWN} of {len(result.changes):,}. --out FILE.csv writes them all.")
    click.echo(f"\n{_conclusion(result)}")
