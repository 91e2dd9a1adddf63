"""The commands that judge a model on labelled records."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from branchwise import runtime
from branchwise.errors import BranchwiseError
from branchwise.settings import read_mapping
from branchwise.storage import Place
from branchwise_cli.output import (
    any_folder,
    existing_data,
    json_option,
    keys_as_arguments,
    print_json,
    print_table,
    report,
)

RAY_FROM_RECORDS = 5000
_YAML = (".yaml", ".yml")
_NOT_FIGURES = ("passed", "cells", "log_odds")

data_argument = click.argument("data", callback=existing_data)
task_option = click.option("--task", help="Whose columns and questions DATA has, where there are several.")


def reading_options(function: Callable[..., Any]) -> Callable[..., Any]:
    return click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")(task_option(function))


def labelled(model: str, data: str | None, overrides: Sequence[str], task: str | None) -> Any:
    """DATA as the library takes it, or None."""
    if not data:
        if overrides or task:
            raise click.UsageError("KEY=VALUE and --task say how to read DATA, and there is none.")
        return None
    from branchwise_pipelines.labelled_data import labelled_data

    with keys_as_arguments():
        return labelled_data(model, data, overrides, task)


def _a_number(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("give a number from 0 to 1")
    return value


@contextmanager
def assessing(actors: int | None = None, is_large: bool = False) -> Iterator[Any]:
    """In this process, unless there is a cluster or too much to do."""
    if actors or is_large or not runtime.is_embedded():
        with runtime.connected(runs_actor_pools=True):
            from branchwise_pipelines.score.labelled import RayAssessor

            yield RayAssessor(actors)
    else:
        from branchwise.assessment import Assessor

        yield Assessor()


@click.command()
@click.argument("model")
@data_argument
@reading_options
@json_option
def calibrate(model: str, data: str, overrides: tuple[str, ...], task: str | None, as_json: bool) -> None:
    """Fit temperatures on held-out records.

    A checkpoint folder is updated in place; a registered version gets a new version.
    Of an ingested data set, the calibration split is used.
    """
    from branchwise import revision

    report(revision.calibrate(model, labelled(model, data, overrides, task)), as_json)


@click.command()
@click.argument("model")
@click.argument("arguments", nargs=-1, metavar="[DATA] [COSTS.yaml] [KEY=VALUE]...")
@click.option(
    "--error-rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    callback=_a_number,
    help="In place of costs: the largest share of the answers acted on that may be wrong.",
)
@task_option
@click.option("--dry-run", is_flag=True, help="Show the thresholds and their cost, and store nothing.")
@json_option
def thresholds(
    model: str,
    arguments: tuple[str, ...],
    error_rate: float | None,
    task: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Store what mistakes cost, so that answers carry the cheapest action.

    A checkpoint folder is updated in place; a registered version gets a new version.
    Of an ingested data set, the calibration split is used; with no DATA, the version's validation records.
    """
    overrides = [text for text in arguments if re.match(r"[\w.]+=", text) and not Path(text).exists()]
    files = [text for text in arguments if text not in overrides]
    has_costs = error_rate is None or len(files) == 2
    if len(files) > 2 or (has_costs and not files):
        raise click.UsageError("Give COSTS.yaml or --error-rate, and before them at most one DATA.")
    if len(files) == 2 and files[0].lower().endswith(_YAML) and not files[1].lower().endswith(_YAML):
        raise click.UsageError("Give DATA first, and COSTS.yaml after it.")
    if len(files) == 1:
        has_costs = _holds_costs(files[0], is_expected=has_costs)
    costs = Path(files.pop()) if has_costs else None
    from branchwise import revision

    data = labelled(model, next(iter(files), None), overrides, task)
    report(revision.set_costs(model, data, costs, dry_run, error_rate), as_json)


def _holds_costs(only_file: str, is_expected: bool) -> bool:
    is_yaml = only_file.lower().endswith(_YAML)
    if is_expected and not (is_yaml or only_file.lower().endswith(".json")):
        raise click.UsageError(f"Give COSTS.yaml or --error-rate after {only_file}.")
    return is_expected or (is_yaml and "costs" in read_mapping(Path(only_file)))


@click.command()
@click.argument("model")
@data_argument
@reading_options
@click.option(
    "--report",
    "folder",
    callback=any_folder,
    metavar="DIR",
    help="Write report.html and metrics.json here.",
)
@click.option(
    "--error-rate",
    type=click.FloatRange(0, 1),
    default=0.05,
    callback=_a_number,
    show_default=True,
    help="That the automatable share may have.",
)
@click.option(
    "--letter-questions",
    type=click.IntRange(min=0),
    default=200,
    show_default=True,
    help="The most of each task to ask of the untrained backbone, as a baseline.",
)
@click.option(
    "--actors",
    type=click.IntRange(min=1),
    help=f"Run on Ray Data with so many. From {RAY_FROM_RECORDS:,} records it does anyway.",
)
@json_option
def evaluate(
    model: str,
    data: str,
    overrides: tuple[str, ...],
    task: str | None,
    folder: Place | None,
    error_rate: float,
    letter_questions: int,
    actors: int | None,
    as_json: bool,
) -> None:
    """Measure accuracy and calibration.

    Of an ingested data set, the test split is used.
    """
    from branchwise import assessment
    from branchwise.locate import locate
    from branchwise.promotion import evaluating

    records, found = assessment.load_records(labelled(model, data, overrides, task), "test"), locate(model)
    with assessing(actors, is_large=len(records) >= RAY_FROM_RECORDS) as assessor:
        report(evaluating.evaluate(found, records, assessor, folder, error_rate, letter_questions), as_json)


@click.command()
@click.argument("model")
@click.argument("data", callback=existing_data, required=False)
@reading_options
@click.option(
    "--effort",
    type=click.IntRange(1, 64),
    default=1,
    show_default=True,
    help="Multiplies the samples, and the needle's longest state of 2,048 tokens.",
)
@json_option
def check(
    model: str, data: str | None, overrides: tuple[str, ...], task: str | None, effort: int, as_json: bool
) -> None:
    """Check a model's mechanism, on built-in questions or those of DATA."""
    from branchwise import assessment
    from branchwise.locate import locate

    given = labelled(model, data, overrides, task)
    records, found = assessment.load_records(given, "validation") if given else [], locate(model)
    checks = assessment.Assessor().checks(found, records, effort)
    if as_json:
        print_json({"model": found.uri, "checks": checks})
    else:
        verdicts, rows = {True: "pass", False: "FAIL", None: ""}, []
        for name, own in checks.items():
            figures = [f"{key} {value:.3g}" for key, value in own.items() if key not in _NOT_FIGURES]
            rows.append((name, verdicts[own.get("passed")], figures))
        print_table(rows)
    if failed := [name for name, own in checks.items() if own.get("passed") is False]:
        raise BranchwiseError(f"{found.uri} fails these checks: {', '.join(failed)}. Do not serve it.")
