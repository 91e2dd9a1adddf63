"""The command that picks rows for a person to label or check."""

from pathlib import Path
from typing import Any

import click

from branchwise.storage.location import Location
from branchwise_cli.options import PATH, GivenData, json_option, keys_as_arguments, number_option, takes_data
from branchwise_cli.printing.basics import show
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.review import SUFFIXES


def _new_sheet(context: click.Context, option: click.Parameter, value: str) -> Location:
    sheet = Location.at(value)
    if not sheet.name.lower().endswith(SUFFIXES):
        raise click.BadParameter(f"end its name in {' or '.join(SUFFIXES)}.")
    if sheet.exists():
        raise click.BadParameter(f"{value} exists, and may hold someone's answers. Choose a new name.")
    return sheet


@click.command()
@click.argument("model")
@takes_data()
@click.option("--out", required=True, metavar="FILE", callback=_new_sheet, help="A new .csv or .xlsx file.")
@number_option(
    "--rows",
    click.IntRange(1, 10_000),
    200,
    "The most unlabelled rows to list, and again the most labelled ones.",
)
@number_option(
    "--random",
    click.FloatRange(0, 1),
    0.25,
    "The share of the unlabelled rows to draw at random, for testing.",
)
@click.option(
    "--recipe",
    "recipe_path",
    type=PATH,
    help="Ask its questions, and count its `reviewed` sheets. Needed before any model is trained.",
)
@number_option(
    "--pool",
    click.IntRange(1),
    20_000,
    "The most rows to look at, drawn at random. Lower it for a slow model.",
)
@click.option("--encoder", help="The sentence encoder that tells which rows are alike. Default: the model's.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Fixes the random draws.")
@json_option
def review(
    model: str, data: GivenData, out: Location, recipe_path: Path | None, as_json: bool, **settings: Any
) -> None:
    """Write a sheet of the rows most worth a person's look.

    Of rows with no label, it lists those that would teach most, and some at random. Of labelled rows, it
    lists the labels that look wrong. Name the filled-in sheet under the recipe's `reviewed`.
    """
    recipe = load_recipe(recipe_path) if recipe_path else None
    out.parent.check_is_writable()
    from branchwise.loading.resolve import fetch_model
    from branchwise_pipelines.ingest.reviews import read_reviews
    from branchwise_pipelines.review import job
    from branchwise_pipelines.review.rows import read_rows

    reviewed = set(read_reviews(recipe)) if recipe else set()
    with keys_as_arguments():
        records = read_rows(model, str(data.location), data.overrides, data.task, recipe)
    settings["random_share"] = settings.pop("random")
    show(job.review(fetch_model(model), records, reviewed, out, job.ReviewSettings(**settings)), as_json)
