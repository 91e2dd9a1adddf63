"""The commands that take a recipe."""

from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import click

from branchwise import runtime
from branchwise_cli.output import json_option, report
from branchwise_pipelines.recipe_file import load_recipe


def recipe_command(function: Callable[..., Any]) -> click.Command:
    function = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")(json_option(function))
    return click.command()(
        click.argument("path", metavar="RECIPE", type=click.Path(path_type=Path))(function)
    )


@recipe_command
def run(path: Path, overrides: tuple[str, ...], as_json: bool) -> None:
    """Ingest, train, calibrate, evaluate and register."""
    recipe = load_recipe(path, overrides)
    with runtime.connected():
        from branchwise_pipelines.run import run_recipe

        report(run_recipe(recipe), as_json)


@recipe_command
def train(path: Path, overrides: tuple[str, ...], as_json: bool) -> None:
    """Ingest if needed, then train a checkpoint."""
    recipe = load_recipe(path, overrides)
    with runtime.connected():
        from branchwise_pipelines.run import train_recipe

        report(train_recipe(recipe), as_json)


@recipe_command
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write the data set here.")
@click.option(
    "--show", type=click.IntRange(min=0), metavar="N", help="Print the first N records as JSON lines."
)
def ingest(path: Path, overrides: tuple[str, ...], as_json: bool, out: Path | None, show: int | None) -> None:
    """Turn a recipe's files into labelled records, in four splits."""
    recipe = load_recipe(path, overrides)
    if show is not None:
        from branchwise_pipelines.ingest.records import file_records, source_files

        files = (file for source in recipe.sources for file in source_files(recipe, source))
        for _, record in islice(chain.from_iterable(map(file_records, files)), show):
            click.echo(record.as_json())
        if out is None:
            return
    with runtime.connected():
        from branchwise_pipelines.ingest import job

        folder, manifest = job.ingest(recipe, out)
    if show is None:
        report(
            {"dataset": str(folder), "fingerprint": manifest.fingerprint, "counts": manifest.counts}, as_json
        )
