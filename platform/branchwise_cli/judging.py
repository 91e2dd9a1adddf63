"""The commands that judge a model on labelled records."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from branchwise import runtime
from branchwise.errors import BranchwiseError
from branchwise.storage import Place
from branchwise_cli.output import any_folder, existing_data, json_option, print_json, print_table, report

RAY_FROM_RECORDS = 5000

existing = click.Path(exists=True, path_type=Path)
data_argument = click.argument("data", callback=existing_data)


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
@json_option
def calibrate(model: str, data: str, as_json: bool) -> None:
    """Fit temperatures on held-out records.

    A checkpoint folder is updated in place; a registered version gets a new version.
    Of an ingested data set, the calibration split is used.
    """
    from branchwise import revision

    report(revision.calibrate(model, data), as_json)


@click.command()
@click.argument("model")
@data_argument
@click.argument("costs", metavar="COSTS.yaml", type=existing)
@click.option("--dry-run", is_flag=True, help="Show the thresholds and their cost, and store nothing.")
@json_option
def thresholds(model: str, data: str, costs: Path, dry_run: bool, as_json: bool) -> None:
    """Store what mistakes cost, so that answers carry the cheapest action.

    A checkpoint folder is updated in place; a registered version gets a new version.
    Of an ingested data set, the calibration split is used.
    """
    from branchwise import revision

    report(revision.set_costs(model, data, costs, dry_run), as_json)


@click.command()
@click.argument("model")
@data_argument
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
    folder: Place | None,
    error_rate: float,
    letter_questions: int,
    actors: int | None,
    as_json: bool,
) -> None:
    """Measure accuracy and calibration.

    Of an ingested data set, the test split is used.
    """
    if math.isnan(error_rate):
        raise click.BadParameter("give a number from 0 to 1", param_hint="--error-rate")
    from branchwise import assessment
    from branchwise.locate import locate
    from branchwise.promotion import evaluating

    records, found = assessment.load_records(data, "test"), locate(model)
    with assessing(actors, is_large=len(records) >= RAY_FROM_RECORDS) as assessor:
        report(evaluating.evaluate(found, records, assessor, folder, error_rate, letter_questions), as_json)


@click.command()
@click.argument("model")
@click.argument("data", callback=existing_data, required=False)
@click.option(
    "--effort",
    type=click.IntRange(1, 64),
    default=1,
    show_default=True,
    help="Multiplies the samples, and the needle's longest state of 2,048 tokens.",
)
@json_option
def check(model: str, data: str | None, effort: int, as_json: bool) -> None:
    """Check a model's mechanism, on built-in questions or those of DATA."""
    from branchwise import assessment
    from branchwise.locate import locate

    records, found = assessment.load_records(data, "validation") if data else [], locate(model)
    checks = assessment.Assessor().checks(found, records, effort)
    if as_json:
        print_json({"model": found.uri, "checks": checks})
    else:
        verdicts, rows = {True: "pass", False: "FAIL", None: ""}, []
        for name, own in checks.items():
            figures = [f"{key} {value:.3g}" for key, value in own.items() if key not in ("passed", "cells")]
            rows.append((name, verdicts[own.get("passed")], figures))
        print_table(rows)
    if failed := [name for name, own in checks.items() if own.get("passed") is False]:
        raise BranchwiseError(f"{found.uri} fails these checks: {', '.join(failed)}. Do not serve it.")
