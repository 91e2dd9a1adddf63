"""Printing results, as JSON or for a person."""

import json
import os
from collections.abc import Container, Mapping, Sequence
from functools import singledispatch
from typing import Any

import click

from branchwise.cluster import session
from branchwise.lifecycle.results import CostsResult, CostSweep, Evaluation, Metrics, Promotion, Result
from branchwise_pipelines.doctor import Diagnosis

_METRICS = ("questions", "accuracy", "majority", "letter_logits", "macro_f1", "nll", "brier", "ece")
_ONLY_IN_JSON = ("bins", "intervals", "letter_questions", "checks", "costs", "failed_rules")
_MOST_ACTIONS = 6
_CUTS = {
    "tasks": "{}",
    "types": "{}",
    "option_counts": "{} options",
    "state_lengths": "{} characters",
    "slices": "{}",
    "turns": "turn {}",
}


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


def span(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else ""


def print_fields(fields: Mapping[str, Any], without: Container[str] = ()) -> None:
    """Prints a line for each field that has a value. A mapping's items count as fields."""
    rows: list[tuple[str, Any]] = []
    for key, value in fields.items():
        if value is not None and key not in without:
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
def _evaluation(result: Evaluation) -> None:
    fields = result.model_dump(mode="json", exclude_unset=True)
    right = "agreement" if result.agreement_with else "accuracy"
    first = {
        key: fields.pop(key, None)
        for key in ("model", "checkpoint", "dataset", "run_id", "report", "temperature")
    }
    finer = {f"temperature, {name}": value for name, value in fields.pop("finer_temperatures").items()}
    # Under its own name it would read as the model's error rate.
    fields["errors allowed in automatable"] = fields.pop("error_rate")
    if frozen := fields.pop("frozen_encoder", None):
        fields["frozen-encoder baseline"] = "{accuracy:.4f}, where the model has {model_accuracy:.4f}".format(
            **frozen
        )
    if teachers := fields.pop("agreement_with", None):
        fields["no real labels"] = f"every figure is agreement with {', '.join(teachers)}"
    if taught := fields.pop("taught", None):
        fields["agreement"] = "{agreement:.4f} with the teacher, on {questions:,} more questions".format(
            **taught
        )
    if escalated := fields.pop("escalated", None):
        fields["escalated"] = "{share:.1%} to {to}, under a probability of {below:.3f}".format(**escalated)
        fields[f"{right} alone"] = escalated["accuracy"]
    if scope := fields.pop("out_of_scope", None):
        fields["out of scope"] = "{caught:.1%} of {states:,} states flagged as off-topic".format(**scope)
    print_fields(first | finer | fields, without={*_METRICS, *_CUTS, *_ONLY_IN_JSON})

    groups: list[tuple[str, Metrics]] = [("all", result)]
    for cut, label in _CUTS.items():
        parts = getattr(result, cut)
        if len(parts) > 1:
            groups += [(label.format(name), part) for name, part in parts.items()]
    rows: list[Sequence[Any]] = [("", "questions", right, *_METRICS[2:], f"{right}, 95%")]
    for name, part in groups:
        figures = [getattr(part, metric) for metric in _METRICS]
        rows.append((name, *figures, span(part.intervals.get("accuracy"))))
    click.echo()
    print_table(rows)
    _print_costs(result.costs)


@print_result.register
def _costs(result: CostsResult) -> None:
    print_fields({"model": result.model})
    if result.thresholds:
        click.echo()
        print_table([tuple(result.thresholds[0]), *(tuple(row.values()) for row in result.thresholds)])
    _print_costs(result.costs)


@print_result.register
def _promotion(result: Promotion) -> None:
    print_fields({"model": result.model, "alias": result.alias} | result.dump(), without={"rules", "notes"})


@print_result.register
def _diagnosis(result: Diagnosis) -> None:
    verdicts = {True: "ok", False: "FAIL"}
    print_table([(row.node, row.check, verdicts[row.passed], row.detail) for row in result.findings])


def _print_costs(sweeps: Sequence[CostSweep]) -> None:
    if not sweeps:
        return
    rows: list[Sequence[Any]] = [
        ("costs of", "questions", "cost", "95%", "top answer", "best constant", "actions")
    ]
    for sweep in sweeps:
        figures = (sweep.cost, span(sweep.interval), sweep.top_answer_cost, sweep.best_constant_cost)
        rows.append((sweep.question, sweep.questions, *figures, _actions(sweep)))
    click.echo()
    print_table(rows)


def _actions(sweep: CostSweep) -> list[str]:
    if sweep.bands:
        actions = [f"{band['action']} from {band['from']:.4g}" for band in sweep.bands]
        actions[-1] += f" (the probability of {sweep.probability_of})"
        return actions
    shares = sorted(sweep.actions.items(), key=lambda pair: -pair[1])
    actions = [f"{name} {share:.0%}" for name, share in shares]
    return actions if len(actions) <= _MOST_ACTIONS else [*actions[:_MOST_ACTIONS], "..."]
