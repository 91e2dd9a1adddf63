"""The commands that take a recipe."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from branchwise import runtime
from branchwise.errors import located
from branchwise.settings import check_name
from branchwise.storage import Place
from branchwise_cli.output import any_folder, json_option, keys_as_arguments, report
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.recipe_file import load_recipe


def job_name(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    try:
        return value if value is None else check_name(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def resume_options(function: Callable[..., Any]) -> Callable[..., Any]:
    by_id = click.option("--resume", metavar="RUN", help="Go on with this run id from its last checkpoint.")
    by_name = click.option("--name", callback=job_name, help="Start the run of this name, or go on with it.")
    return by_id(by_name(function))


def recipe_command(function: Callable[..., Any]) -> click.Command:
    function = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")(json_option(function))
    return click.command()(
        click.argument("path", metavar="RECIPE", type=click.Path(path_type=Path))(function)
    )


def _with_its_files(path: Path, overrides: tuple[str, ...]) -> Recipe:
    """A missing file is reported before Ray starts."""
    recipe = load_recipe(path, overrides)
    from branchwise_pipelines.reading.inputs import recipe_inputs

    with located(str(path)):
        recipe_inputs(recipe)
    return recipe


@click.command()
@click.argument("location", metavar="FILE")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--text", "texts", multiple=True, metavar="COLUMN", help="A column or path that the model reads."
)
@click.option(
    "--label", "labels", multiple=True, metavar="COLUMN", help="A column or path that it should predict."
)
def init(location: str, overrides: tuple[str, ...], texts: tuple[str, ...], labels: tuple[str, ...]) -> None:
    """Print a starter recipe for a file, folder, glob or URI.

    KEY=VALUE says what the file does not, as in encoding=cp1252 or sheet=Tickets.
    """
    from branchwise_pipelines.starter.writing import starter_recipe

    with keys_as_arguments():
        click.echo(starter_recipe(location, texts, labels, overrides), nl=False)


@recipe_command
@resume_options
def run(path: Path, overrides: tuple[str, ...], as_json: bool, resume: str | None, name: str | None) -> None:
    """Ingest, train, calibrate, evaluate and register."""
    recipe = _with_its_files(path, overrides) if resume is None else load_recipe(path, overrides)
    with runtime.connected():
        from branchwise_pipelines.run import run_recipe

        report(run_recipe(recipe, resume, name), as_json)


@recipe_command
@resume_options
def train(
    path: Path, overrides: tuple[str, ...], as_json: bool, resume: str | None, name: str | None
) -> None:
    """Ingest if needed, then train a checkpoint."""
    recipe = _with_its_files(path, overrides) if resume is None else load_recipe(path, overrides)
    with runtime.connected():
        from branchwise_pipelines.run import train_recipe

        report(train_recipe(recipe, resume, name), as_json)


@recipe_command
@click.option("--out", callback=any_folder, metavar="DIR", help="Write the data set here.")
@click.option(
    "--show", type=click.IntRange(min=0), metavar="N", help="Print the first N records as JSON lines."
)
def ingest(
    path: Path, overrides: tuple[str, ...], as_json: bool, out: Place | None, show: int | None
) -> None:
    """Turn a recipe's files into labelled records, in four splits."""
    recipe = _with_its_files(path, overrides) if show is None else load_recipe(path, overrides)
    if show is not None:
        from branchwise_pipelines.ingest.preview import first_records

        for record in first_records(recipe, show):
            click.echo(record)
        if out is None:
            return
    with runtime.connected():
        from branchwise_pipelines.ingest import job

        folder, manifest = job.ingest(recipe, out)
    if show is None:
        result: dict[str, Any] = {
            "dataset": str(folder),
            "fingerprint": manifest.fingerprint,
            "counts": manifest.counts,
        }
        result |= {
            fate: manifest.total(fate)
            for fate in ("filtered", "rejected", "merged", "overlapping", "shortened")
        }
        report(
            result | manifest.model_dump(include={"sources", "tokens", "labels"} if as_json else set()),
            as_json,
        )
