"""The commands that work on a decision log."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TextIO

import click

from branchwise import runtime
from branchwise.contract.redaction import Redactor
from branchwise.decisions.entries import MOST_OUTCOMES
from branchwise.decisions.log import DecisionLog, line_of
from branchwise.errors import InputError
from branchwise.storage import Place
from branchwise_cli.judging import RAY_FROM_RECORDS, assessing
from branchwise_cli.output import (
    any_folder,
    json_option,
    keys_as_arguments,
    print_json,
    print_table,
    report,
    span,
)

SHOWN_UNMATCHED = 20
_LIVE = ("from", "decisions", "judged", "accuracy", "ece", "confidence", "flagged")


def _moment(context: click.Context, option: click.Parameter, value: str | None) -> datetime | None:
    try:
        if value and value.endswith("d"):
            return datetime.now(UTC) - timedelta(float(value[:-1]))
        found = datetime.fromisoformat(value) if value is not None else None
    except (ValueError, OverflowError):
        raise click.BadParameter("write 2025-03-31, 2025-03-31T14:30+01:00, or 7d for a week ago") from None
    return found.replace(tzinfo=found.tzinfo or UTC) if found else None


log_argument = click.argument("log", callback=lambda context, option, value: DecisionLog.open(value))


def window_options(function: Callable[..., Any]) -> Callable[..., Any]:
    since = click.option("--since", callback=_moment, metavar="TIME", help="Of the decisions: a date, or 7d.")
    return since(
        click.option("--until", callback=_moment, metavar="TIME", help="Up to, and without, this.")(
            json_option(function)
        )
    )


def _print_tally(result: Mapping[str, Any]) -> None:
    outcomes = [f"{count:,} {fate}" for fate, count in result["outcomes"].items()]
    examples = {own["reason"]: f", as for {own['request_id']}" for own in result.get("examples", ())}
    unmatched = [
        (f"{count:,} unmatched", why + examples.get(why, "")) for why, count in result["unmatched"].items()
    ]
    print_table([("decisions", f"{result['decisions']:,}"), ("outcomes", outcomes), *unmatched])
    click.echo()


@click.group()
def feedback() -> None:
    """Learn from outcomes. LOG is the folder or URI of `serve --decisions`."""


@feedback.command()
@log_argument
@click.argument("location", metavar="FILE")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--question", metavar="ID", help="For rows that name none.")
@json_option
def add(
    log: DecisionLog, location: str, overrides: tuple[str, ...], question: str | None, as_json: bool
) -> None:
    """Add outcomes from a file with the columns request_id, question, and label or was_right.

    KEY=VALUE names another column, as in label=final_team, or a layout key, as in encoding=cp1252.
    """
    from branchwise_pipelines.feedback.outcome_files import read_outcomes

    with keys_as_arguments():
        outcomes, blank = read_outcomes(location, overrides, question)
    redactor = Redactor(log.manifest().redact)
    for start in range(0, len(outcomes), size := 10 * MOST_OUTCOMES):
        log.append("outcomes", (line_of(own.received(redactor)) for own in outcomes[start : start + size]))
    click.echo("`branchwise feedback report` tells whether they match decisions.", err=True)
    report({"stored": len(outcomes), "blank": blank}, as_json)


@feedback.command("report")
@log_argument
@click.option("--periods", type=click.IntRange(1, 100), default=6, show_default=True, help="At most.")
@window_options
def live_report(log: DecisionLog, periods: int, as_json: bool, **window: Any) -> None:
    """Report each version's live accuracy, calibration and drift."""
    with runtime.connected():
        from branchwise_pipelines.feedback import joining, live, matching

        seen = joining.join(log, joining.Window(**window), live.observe, tally := matching.Tally())
        questions = live.summarise(seen, periods)
    drifted = live.has_drifted(questions)
    result = tally.summary() | {"examples": tally.unmatched[:SHOWN_UNMATCHED], "drifted": drifted}
    if as_json:
        return print_json(result | {"questions": questions})
    _print_tally(result)
    for own in questions:
        usual = own["usual_accuracy"]
        then = (
            "no profile, so drift is not judged" if usual is None else f"accuracy {usual:.3f} at calibration"
        )
        print_table([(own["question"], own["model"], then)])
        parts: list[Any] = [
            *own["periods"],
            *[own | {"from": "all", "drift": None}] * (len(own["periods"]) > 1),
        ]
        rows = [
            (*map(part.get, _LIVE), span(part["intervals"].get("accuracy")), part["drift"]) for part in parts
        ]
        print_table([(*_LIVE, "accuracy, 95%", "drift"), *rows])
        click.echo()
    return None


def _share_option(split: str) -> Any:
    kind = click.FloatRange(0, 1, min_open=True, max_open=True)
    return click.option(f"--{split}", type=kind, default=0.1, show_default=True, help="Its share.")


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
    log: DecisionLog, out: Place, name: str | None, since: Any, until: Any, as_json: bool, **shares: Any
) -> None:
    """Join decisions to their outcomes, as records split by time, with a recipe that retrains on them."""
    from branchwise_pipelines.feedback import exporting, joining, matching

    if not sum(shares.values()) < 1:
        raise InputError("--validation, --calibration and --test must add up to less than 1.")
    exporting.check_out(out)
    with runtime.connected():
        found = joining.join(
            log, joining.Window(since, until), exporting.as_records, tally := matching.Tally()
        )
        result = exporting.export(found, tally, out, shares, name) | tally.summary()  # type: ignore[arg-type]
    if as_json:
        return print_json(result)
    _print_tally(result)
    splits = result["splits"]
    print_table([("", *splits["train"]), *((split, *own.values()) for split, own in splits.items())])
    return click.echo(f"\nTo retrain: branchwise run {result['recipe']}")


@feedback.command()
@log_argument
@click.argument("model")
@window_options
def estimate(log: DecisionLog, model: str, as_json: bool, **window: Any) -> None:
    """Estimate what MODEL would have cost on the logged traffic, against the versions that answered it."""
    from branchwise.locate import locate
    from branchwise_pipelines.feedback import estimating, joining, matching

    candidate = locate(model)
    with runtime.connected():
        cases = list(joining.join(log, joining.Window(**window), matching.with_outcomes, matching.Tally()))
    cases.sort(key=lambda case: case.decision.request_id)
    with assessing(is_large=len(cases) >= RAY_FROM_RECORDS) as assessor:
        result = estimating.estimate(candidate, cases, assessor)
    if as_json:
        return print_json(result)
    print_table([("model", result["model"]), ("left out, as it trained on them", result["trained_on"])])
    click.echo()
    rows: list[tuple[Any, ...]] = [
        ("", "decisions", "measure", "candidate", "95%", "as logged", "95%", "difference", "95%")
    ]
    for own in result["questions"]:
        figures = ((own[key], span(own["intervals"].get(key))) for key in estimating.FIGURES)
        unit = "cost" if own["has_costs"] else "error rate"
        rows.append((own["question"], own["decisions"], unit, *(cell for pair in figures for cell in pair)))
    return print_table(rows)


@feedback.command()
@log_argument
@click.argument("ids", metavar="[REQUEST_ID]...", nargs=-1)
@click.option("--file", type=click.File(encoding="utf-8-sig", errors="replace"), help="An id on each line.")
@json_option
def erase(log: DecisionLog, ids: tuple[str, ...], file: TextIO | None, as_json: bool) -> None:
    """Remove these requests' decisions and outcomes from the log."""
    from branchwise_pipelines.feedback import joining, outcome_files

    if not (wanted := set(map(outcome_files.request_id, [*ids, *filter(str.strip, file or ())]))):
        raise InputError("Give request ids, or --file.")
    with runtime.connected():
        result = joining.erase(log, wanted)
    if result["not_found"]:
        click.echo(
            "Warning: some have no decision in the log. One made in the last minute may yet be written.",
            err=True,
        )
    report(result, as_json)
