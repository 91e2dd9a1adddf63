"""Printing a model's figures, question by question, and what its costs come to."""

from collections.abc import Iterator, Sequence
from typing import Any

import click

from branchwise.lifecycle.report.sentences import CROSS_VALIDATED, describe_questions
from branchwise.lifecycle.results.evaluation import CostsResult, Evaluation
from branchwise.quality.results import BaselineGap, CostSweep, Metrics
from branchwise_cli.printing.basics import (
    name_accuracy,
    print_fields,
    print_lines,
    print_result,
    print_table,
    span,
)

_MAX_ACTIONS = 6
_LABELS = {"option_counts": "{} options", "state_lengths": "{} characters", "turns": "turn {}"}
_HEADINGS = {"letter_logits": "untrained", "frozen_encoder": "frozen encoder", "bag_of_words": "bag of words"}


def _print_parts(result: Evaluation, parts: Sequence[tuple[str, Metrics]], metrics: Sequence[str]) -> None:
    right = name_accuracy(result)

    metrics = [name for name in metrics if any(getattr(part, name, None) is not None for _, part in parts)]
    rows: list[Sequence[Any]] = [
        ("question", "cases", right, "95%", *(_HEADINGS.get(name, name) for name in metrics))
    ]
    for name, part in parts:
        figures = [getattr(part, metric, None) for metric in metrics]
        figures = [one.accuracy if isinstance(one, BaselineGap) else one for one in figures]
        rows.append((name, part.questions, part.accuracy, span(part.intervals.get("accuracy")), *figures))
    print_table(rows)


def print_questions(result: Evaluation) -> None:
    """Prints the few figures that matter, for each question."""
    metrics = ("majority", "letter_logits", "frozen_encoder", "bag_of_words", "ece")
    _print_parts(result, list(result.by_question.items()), metrics)


def write_remarks(result: Evaluation) -> Iterator[str]:
    if result.cross_validated:
        yield CROSS_VALIDATED
    if result.agreement_with:
        yield f"There are no real labels: every figure is agreement with {', '.join(result.agreement_with)}."
    if taught := result.taught:
        yield f"On {taught.questions:,} more cases, its agreement with the teacher is {taught.agreement:.1%}."
    if escalated := result.escalated:
        right = name_accuracy(result)
        yield (
            f"It escalated {escalated.share:.1%} to {escalated.to}, under a probability of "
            f"{escalated.below:.3f}. The small model's {right} alone is {escalated.accuracy:.4f}."
        )
    if scope := result.out_of_scope:
        yield f"The guard flags {scope.caught:.1%} of {scope.states:,} out-of-scope states as off-topic."


@print_result.register
def _evaluation(result: Evaluation) -> None:
    fields = {"model": result.model, "report": result.report, "temperature": result.temperature}
    fields |= {f"temperature, {name}": value for name, value in result.finer_temperatures.items()}
    print_fields(fields | {"flagged": result.flagged, "trained_on": result.trained_on or None})

    parts: list[tuple[str, Metrics]] = list(result.by_question.items())
    if len(parts) > 1:
        parts.append(("(all)", result))
    for kind, named in result.breakdowns().items():
        parts += [(f"({_LABELS.get(kind, '{}').format(name)})", part) for name, part in named.items()]
    click.echo()
    _print_parts(
        result, parts, ("majority", "letter_logits", "bag_of_words", "macro_f1", "nll", "ece", "automatable")
    )
    click.echo()
    print_lines([*write_remarks(result), *describe_questions(result)])
    _print_costs(result.costs)


@print_result.register
def _costs(result: CostsResult) -> None:
    print_fields({"model": result.model})
    if result.thresholds:
        click.echo()
        print_table([tuple(result.thresholds[0]), *(tuple(row.values()) for row in result.thresholds)])
    _print_costs(result.costs)


def _print_costs(sweeps: Sequence[CostSweep]) -> None:
    sweeps = [sweep for sweep in sweeps if not sweep.promised]
    if not sweeps:
        return
    rows: list[Sequence[Any]] = [
        ("costs of", "cases", "cost", "95%", "top answer", "best constant", "actions")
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
    return actions if len(actions) <= _MAX_ACTIONS else [*actions[:_MAX_ACTIONS], "..."]
