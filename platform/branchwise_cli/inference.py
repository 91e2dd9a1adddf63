"""The commands that run a model in this process, without Ray."""

import json
from pathlib import Path
from typing import BinaryIO

import click

from branchwise.contract.content import MAX_BODY_BYTES, load_json, validated
from branchwise.contract.requests import Request
from branchwise.datasets import located
from branchwise.errors import InputError
from branchwise_cli.output import json_option, print_json, report

data_argument = click.argument("data", type=click.Path(exists=True, path_type=Path))


@click.command()
@click.argument("model")
@data_argument
@json_option
def calibrate(model: str, data: Path, as_json: bool) -> None:
    """Fit a temperature on held-out records.

    A checkpoint folder is updated in place; a registered version gets a new version.
    Of an ingested data set, the calibration split is used.
    """
    from branchwise import assessment

    report(assessment.calibrate(model, data), as_json)


@click.command()
@click.argument("model")
@data_argument
@click.option(
    "--report",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also write metrics.json here.",
)
@json_option
def evaluate(model: str, data: Path, folder: Path | None, as_json: bool) -> None:
    """Measure accuracy and calibration.

    Of an ingested data set, the test split is used.
    """
    from branchwise import assessment

    result = assessment.evaluate(model, data)
    report(result, as_json)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "metrics.json").write_text(json.dumps(result, indent=2) + "\n")


@click.command()
@click.argument("model")
@click.argument("file", metavar="REQUEST.json", type=click.File("rb"))
@click.option("--json", is_flag=True, expose_value=False, help="The answer is always JSON.")
def decide(model: str, file: BinaryIO) -> None:
    """Answer one request. Give - to read it from standard input."""
    with located(file.name):
        body = file.read(MAX_BODY_BYTES + 1)
        if len(body) > MAX_BODY_BYTES:
            raise InputError(f"a request is at most {MAX_BODY_BYTES // 2**20} MiB. Shorten it.")
        request = validated(Request, load_json(body))

    from branchwise.decider import Decider

    decider = Decider.load(model)
    with located(file.name):
        print_json(decider.decide(request).model_dump())
