"""The commands that try a model: calibrate, thresholds, evaluate, check and decide."""

import re
from pathlib import Path
from typing import Any, BinaryIO

import click

from branchwise.contract.json import MAX_BODY_BYTES, load_json
from branchwise.contract.promises import DEFAULT_CONFIDENCE, Promises
from branchwise.contract.requests import Request
from branchwise.contract.schema import validated
from branchwise.errors import BranchwiseError, InputError, error_prefix
from branchwise.formats.yaml import read_mapping
from branchwise.lifecycle.results.evaluation import CheckResult, CostsResult
from branchwise.lifecycle.results.promises import ThresholdsResult
from branchwise_cli.options import GivenData, any_folder, json_option, number_option, takes_data, task_option
from branchwise_cli.printing.basics import print_json, print_lines, print_result, print_table, show
from branchwise_pipelines.score import RAY_FROM_RECORDS, open_predictor

_YAML = (".yaml", ".yml")
_NOT_FIGURES = ("passed", "cells", "log_odds")


@click.command()
@click.argument("model")
@takes_data()
@json_option
def calibrate(model: str, data: GivenData, as_json: bool) -> None:
    """Fit temperatures on held-out records.

    A checkpoint folder is updated in place; a registered version gets a new version.
    Of an ingested data set, the calibration split is used.
    """
    from branchwise.lifecycle import calibrate

    show(calibrate.calibrate(model, data.labelled(model)), as_json)


def _parse_rates(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, dict[str, float]]:
    rates: dict[str, dict[str, float]] = {}
    for value in values:
        match = re.fullmatch(r"(.+?)=(.+):(0?\.\d*[1-9]\d*)", value, re.DOTALL)
        if not match:
            raise click.BadParameter("write QUESTION=ANSWER:R, with R between 0 and 1, as in toxic=true:0.9")
        rates.setdefault(match[1], {})[match[2]] = float(match[3])
    return rates


def _holds_costs(only_file: str, is_expected: bool) -> bool:
    is_yaml = only_file.lower().endswith(_YAML)
    if is_expected and not (is_yaml or only_file.lower().endswith(".json")):
        raise click.UsageError(f"Give COSTS.yaml or --error-rate after {only_file}.")
    return is_expected or (is_yaml and "costs" in read_mapping(Path(only_file)))


def _rate_option(name: str, help: str) -> Any:
    return click.option(name, multiple=True, callback=_parse_rates, metavar="QUESTION=ANSWER:R", help=help)


@click.command()
@click.argument("model")
@click.argument("arguments", nargs=-1, metavar="[DATA] [COSTS.yaml] [KEY=VALUE]...")
@number_option(
    "--error-rate",
    click.FloatRange(0, 1, min_open=True, max_open=True),
    help="In place of costs: the largest share of the answers acted on that may be wrong.",
)
@_rate_option(
    "--min-recall", "Of the cases with that answer, the share that must get it or review as action."
)
@_rate_option("--min-precision", "Of the cases that get that action, the share that must have that answer.")
@number_option(
    "--confidence",
    click.FloatRange(0.5, 1, max_open=True),
    DEFAULT_CONFIDENCE,
    "The chance that a question's promises hold on new traffic.",
)
@task_option
@click.option("--dry-run", is_flag=True, help="Show the thresholds and their cost, and store nothing.")
@json_option
def thresholds(
    model: str,
    arguments: tuple[str, ...],
    task: str | None,
    dry_run: bool,
    as_json: bool,
    **targets: Any,
) -> None:
    """Store what mistakes cost, or what must hold on new traffic, so that answers carry an action.

    A checkpoint folder is updated in place; a registered version gets a new version.
    Of an ingested data set, the calibration split is used; with no DATA, the version's validation records.
    A promise takes rows that chose nothing else of the model, and with no DATA finds them among those that
    its run held out. Any others give only an estimate.
    """
    overrides = [text for text in arguments if re.match(r"[\w.]+=", text) and not Path(text).exists()]
    files = [text for text in arguments if text not in overrides]
    has_targets = any(targets[key] for key in ("error_rate", "min_recall", "min_precision"))
    has_costs = not has_targets or len(files) == 2
    if len(files) > 2 or (has_costs and not files):
        raise click.UsageError(
            "Give COSTS.yaml or --error-rate, --min-recall or --min-precision, after at most one DATA."
        )
    if len(files) == 2 and files[0].lower().endswith(_YAML) and not files[1].lower().endswith(_YAML):
        raise click.UsageError("Give DATA first, and COSTS.yaml after it.")
    if len(files) == 1:
        has_costs = _holds_costs(files[0], is_expected=has_costs)
    costs = Path(files.pop()) if has_costs else None
    from branchwise.lifecycle.costs import set_costs

    data = GivenData(files[0] if files else None, overrides, task).labelled(model)
    show(
        set_costs(model, data, costs, dry_run, validated(Promises, targets) if has_targets else None), as_json
    )


@print_result.register
def _thresholds(result: ThresholdsResult) -> None:
    print_result.dispatch(CostsResult)(result)
    for promise in result.promises:
        shares = f"On these records it handles {promise.handled:.1%} by itself"
        if promise.flagged is not None:
            shares += f", and flags {promise.flagged:.1%} as {promise.answer!r} or for review"
        print_lines(["", f"{promise.question}: {promise.describe()}", f"{shares}."])


@click.command()
@click.argument("model")
@takes_data()
@click.option(
    "--report", "folder", callback=any_folder, metavar="DIR", help="Write report.html and metrics.json here."
)
@number_option("--error-rate", click.FloatRange(0, 1), 0.05, "That the automatable share may have.")
@number_option(
    "--letter-questions",
    click.IntRange(min=0),
    200,
    "The most of each task to ask of the untrained backbone, as a baseline.",
)
@number_option(
    "--actors",
    click.IntRange(min=1),
    help=f"Run on Ray Data with so many. From {RAY_FROM_RECORDS:,} records it does anyway.",
)
@json_option
def evaluate(model: str, data: GivenData, actors: int | None, as_json: bool, **options: Any) -> None:
    """Measure accuracy and calibration.

    Of an ingested data set, the test split is used.
    """
    from branchwise.lifecycle import evaluate
    from branchwise.lifecycle.records import load_records
    from branchwise.loading.resolve import fetch_model

    records = load_records(data.labelled(model, takes_later_names=True), "test")
    resolved = fetch_model(model)
    with open_predictor(len(records), actors) as predictor:
        show(evaluate.evaluate(resolved, records, predictor, **options), as_json)


@click.command()
@click.argument("model")
@takes_data(required=False)
@number_option(
    "--effort",
    click.IntRange(1, 64),
    1,
    "Multiplies the samples, and the needle's longest state of 2,048 tokens.",
)
@json_option
def check(model: str, data: GivenData, effort: int, as_json: bool) -> None:
    """Check a model's mechanism, on built-in questions or those of DATA."""
    from branchwise.lifecycle import evaluate
    from branchwise.loading.resolve import fetch_model

    records = data.labelled(model)
    result = evaluate.check(fetch_model(model), records, effort)
    show(result, as_json)
    if result.failed:
        raise BranchwiseError(
            f"{result.model} fails these checks: {', '.join(result.failed)}. Do not serve it."
        )


@print_result.register
def _checks(result: CheckResult) -> None:
    verdicts = {True: "pass", False: "FAIL", None: ""}
    rows = []
    for name, check in result.checks.items():
        figures = [f"{key} {value:.3g}" for key, value in check.items() if key not in _NOT_FIGURES]
        rows.append((name, verdicts[check.get("passed")], figures))
    print_table(rows)


@click.command()
@click.argument("model")
@click.argument("file", metavar="REQUEST.json", type=click.File("rb"))
@click.option("--json", is_flag=True, expose_value=False, help="The answer is always JSON.")
def decide(model: str, file: BinaryIO) -> None:
    """Answer one request. Give - to read it from standard input."""
    with error_prefix(file.name):
        body = file.read(MAX_BODY_BYTES + 1)
        if len(body) > MAX_BODY_BYTES:
            raise InputError(f"a request is at most {MAX_BODY_BYTES // 2**20} MiB. Shorten it.")
        request = validated(Request, load_json(body))

    from branchwise.decider import Decider

    decider = Decider.load(model)
    with error_prefix(file.name):
        print_json(decider.decide(request).model_dump())
