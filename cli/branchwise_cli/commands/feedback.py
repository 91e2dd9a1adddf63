"""The commands that work on a decision log."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TextIO

import click

from branchwise.errors import InputError
from branchwise.formats.decision_log import DecisionLog
from branchwise.storage.location import Location
from branchwise_cli.options import any_folder, json_option, keys_as_arguments, overrides_argument
from branchwise_cli.printing.basics import print_lines, print_result, print_table, show, span
from branchwise_pipelines.decision_log.join import LogReader, Window
from branchwise_pipelines.decision_log.outcomes import OutcomeCounts
from branchwise_pipelines.feedback import CostEstimate, LiveReport, LoggedRecords, Matching
from branchwise_pipelines.score import open_predictor

_LIVE = ("from", "decisions", "judged", "accuracy", "ece", "confidence", "flagged")

log_argument = click.argument("log", callback=lambda context, option, value: DecisionLog.open(value))


def _moment(context: click.Context, option: click.Parameter, value: str | None) -> datetime | None:
    try:
        if value and value.endswith("d"):
            return datetime.now(UTC) - timedelta(float(value[:-1]))
        moment = datetime.fromisoformat(value) if value is not None else None
    except (ValueError, OverflowError):
        raise click.BadParameter("write 2025-03-31, 2025-03-31T14:30+01:00, or 7d for a week ago") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC) if moment else None


def window_options(function: Callable[..., Any]) -> Callable[..., Any]:
    since = click.option("--since", callback=_moment, metavar="TIME", help="Of the decisions: a date, or 7d.")
    until = click.option("--until", callback=_moment, metavar="TIME", help="Up to, and without, this.")
    return since(until(json_option(function)))


def _share_option(split: str) -> Any:
    kind = click.FloatRange(0, 1, min_open=True, max_open=True)
    return click.option(f"--{split}", type=kind, default=0.1, show_default=True, help="Its share.")


def _print_matching(result: Matching) -> None:
    outcomes = [f"{count:,} {fate}" for fate, count in result.outcomes.items()]
    examples = {example["reason"]: f", as for {example['request_id']}" for example in result.examples}
    unmatched = [
        (f"{count:,} unmatched", why + examples.get(why, "")) for why, count in result.unmatched.items()
    ]
    print_table([("decisions", f"{result.decisions:,}"), ("outcomes", outcomes), *unmatched])
    click.echo()


@click.group()
def feedback() -> None:
    """Learn from outcomes. LOG is the folder or URI of `serve --decisions`."""


@feedback.command()
@log_argument
@click.argument("location", metavar="FILE")
@overrides_argument
@click.option("--question", metavar="ID", help="For rows that name none.")
@json_option
def add(
    log: DecisionLog, location: str, overrides: tuple[str, ...], question: str | None, as_json: bool
) -> None:
    """Add outcomes from a file with the columns request_id, question, and label or was_right.

    KEY=VALUE names another column, as in label=final_team, or a layout key, as in encoding=cp1252.
    """
    from branchwise_pipelines.feedback.outcome_files import add_outcomes

    with keys_as_arguments():
        result = add_outcomes(log, location, overrides, question)
    click.echo("`branchwise feedback report` tells whether they match decisions.", err=True)
    show(result, as_json)


@feedback.command("report")
@log_argument
@click.option("--periods", type=click.IntRange(1, 100), default=6, show_default=True, help="At most.")
@window_options
def live_report(log: DecisionLog, periods: int, as_json: bool, **window: Any) -> None:
    """Report each version's live accuracy, calibration, drift and promises."""
    from branchwise_pipelines.feedback.live import report_live

    show(report_live(log, Window(**window), periods), as_json)


@print_result.register
def _live(result: LiveReport) -> None:
    _print_matching(result)
    for question in result.questions:
        usual = question.usual_accuracy
        lacking = "no real labels at calibration"
        if question.drift is None:
            lacking = "no profile, so drift is not judged"
        then = lacking if usual is None else f"accuracy {usual:.3f} at calibration"
        print_table([(question.question, question.model, then)])
        whole = [question.model_copy(update={"start": "all", "drift": None})] * (len(question.periods) > 1)
        rows = [
            (*map(period.dump().get, _LIVE), span(period.intervals.get("accuracy")), period.drift)
            for period in (*question.periods, *whole)
        ]
        print_table([(*_LIVE, "accuracy, 95%", "drift"), *rows])
        click.echo()
    print_lines([promise.describe() for promise in result.promises])


@feedback.command()
@log_argument
@click.option(
    "--out", required=True, metavar="DIR", callback=any_folder, help="Earlier records are replaced."
)
@click.option("--name", help="The registered model whose decisions to take, where several answered.")
@_share_option("validation")
@_share_option("calibration")
@_share_option("test")
@window_options
def records(
    log: DecisionLog, out: Location, name: str | None, since: Any, until: Any, as_json: bool, **shares: Any
) -> None:
    """Join decisions to their outcomes, as records split by time, with a recipe that retrains on them."""
    from branchwise_pipelines.feedback import export

    if not sum(shares.values()) < 1:
        raise InputError("--validation, --calibration and --test must add up to less than 1.")
    export.check_output_folder(out)
    show(export.export(LogReader(log, Window(since, until)), out, shares, name), as_json)  # type: ignore[arg-type]


@print_result.register
def _records(result: LoggedRecords) -> None:
    _print_matching(result)
    rows = [(split, *figures.values()) for split, figures in result.splits.items()]
    print_table([("", *result.splits["train"]), *rows])
    click.echo(f"\nTo retrain: branchwise run {result.recipe}")


@feedback.command()
@log_argument
@click.argument("model")
@window_options
def estimate(log: DecisionLog, model: str, as_json: bool, **window: Any) -> None:
    """Estimate what MODEL would have cost on the logged traffic, against the versions that answered it."""
    from branchwise.loading.resolve import fetch_model
    from branchwise_pipelines.feedback import estimate

    candidate = fetch_model(model)
    reader = LogReader(log, Window(**window))
    new_options = reader.find_new_options() if candidate.questions.taxonomy else None
    joined = reader.join(OutcomeCounts(), new_options, needs_outcome=True)
    cases = sorted(joined, key=lambda case: case.decision.request_id)
    with open_predictor(len(cases)) as predictor:
        show(estimate.estimate(candidate, cases, predictor), as_json)


@print_result.register
def _estimate(result: CostEstimate) -> None:
    print_table([("model", result.model), ("left out, as it trained on them", result.trained_on)])
    click.echo()
    rows: list[list[Any]] = [
        ["", "decisions", "measure", "candidate", "95%", "as logged", "95%", "difference", "95%"]
    ]
    for question in result.questions:
        row = [question.question, question.decisions, "cost" if question.has_costs else "error rate"]
        for figure in ("cost", "logged_cost", "difference"):
            row += [getattr(question, figure), span(question.intervals.get(figure))]
        rows.append(row)
    print_table(rows)


@feedback.command()
@log_argument
@click.argument("ids", metavar="[REQUEST_ID]...", nargs=-1)
@click.option("--file", type=click.File(encoding="utf-8-sig", errors="replace"), help="An id on each line.")
@json_option
def erase(log: DecisionLog, ids: tuple[str, ...], file: TextIO | None, as_json: bool) -> None:
    """Remove these requests' decisions and outcomes from the log, and keep them out of later training."""
    from branchwise_pipelines.feedback import erasing, outcome_files

    lines = [line for line in file if line.strip()] if file else []
    wanted = {outcome_files.request_id(text) for text in [*ids, *lines]}
    if not wanted:
        raise InputError("Give request ids, or --file.")
    result = erasing.erase(log, wanted)
    if result.not_found:
        click.echo(
            "Warning: some have no decision in the log. One made in the last minute may yet be written.",
            err=True,
        )
    show(result, as_json)
