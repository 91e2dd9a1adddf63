"""The commands that read a user's files: init, ingest and score."""

import os
from pathlib import Path
from typing import Any

import click

from branchwise.cluster import session
from branchwise.contract.schema import validated
from branchwise.storage.location import Location, refuse_secret
from branchwise_cli.options import (
    PATH,
    any_folder,
    json_option,
    keys_as_arguments,
    overrides_argument,
    precision_option,
    recipe_command,
)
from branchwise_cli.printing.basics import print_fields, print_result, show
from branchwise_pipelines.ingest import IngestResult
from branchwise_pipelines.ingest.recipe_files import recipe_with_its_files
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.score import ROWS_PER_FILE, ROWS_PER_FILE_WITH_WORDS


@click.command()
@click.argument("location", metavar="FILE")
@overrides_argument
@click.option(
    "--text", "texts", multiple=True, metavar="COLUMN", help="A column or path that the model reads."
)
@click.option(
    "--label", "labels", multiple=True, metavar="COLUMN", help="A column or path that it should predict."
)
@click.option("--test", metavar="FILE", help="Rows with the same columns, to test on and never to train on.")
@click.option(
    "--options",
    "names",
    multiple=True,
    metavar="A,B,C",
    help="For rows with no labels: the answers to choose among. Repeat it where a name has a comma.",
)
@click.option(
    "--options-file", metavar="FILE", help="The same, as a list or a table of names and their descriptions."
)
@click.option("--question", help="With options: the question, in your own words.")
@click.option("--teacher", metavar="MODEL|URL", help="What answers the rows that have no label.")
def init(
    names: tuple[str, ...], options_file: str | None, question: str | None, teacher: str | None, **source: Any
) -> None:
    """Print a starter recipe for a file, folder, glob or URI.

    KEY=VALUE says what the file does not, as in encoding=cp1252 or sheet=Tickets.
    """
    from branchwise_pipelines.tables.starter.recipe import starter_recipe
    from branchwise_pipelines.tables.starter.unlabelled import read_menu

    if names and options_file:
        raise click.UsageError("Give --options or --options-file, not both.")
    if (question or teacher) and not (names or options_file):
        raise click.UsageError("--question and --teacher go with --options or --options-file.")
    if len(names) == 1 and os.path.isfile(names[0]):  # noqa: PTH113 (Path fails on a long list)
        options_file = names[0]
    if teacher:
        validated(Teacher, refuse_secret(teacher))
    menu = read_menu(names, options_file, question) if names or options_file else None
    with keys_as_arguments():
        click.echo(starter_recipe(menu=menu, teacher=teacher, **source), nl=False)


@recipe_command
@click.option("--out", callback=any_folder, metavar="DIR", help="Write the data set here.")
@click.option(
    "--show",
    "count",
    type=click.IntRange(min=0),
    metavar="N",
    help="Print the first N records as JSON lines.",
)
def ingest(
    path: Path, overrides: tuple[str, ...], as_json: bool, out: Location | None, count: int | None
) -> None:
    """Turn a recipe's files into labelled records, in four splits."""
    recipe = recipe_with_its_files(path, overrides) if count is None else load_recipe(path, overrides)
    if count is not None:
        from branchwise_pipelines.ingest.preview import first_records

        for record in first_records(recipe, count):
            click.echo(record)
        if out is None:
            return
    with session.connected(runs_actor_pools=bool(recipe.teacher)):
        from branchwise_pipelines.ingest import job

        folder, manifest = job.ingest(recipe, out)
    if count is None:
        show(IngestResult.build(folder, manifest), as_json)


@print_result.register
def _ingested(result: IngestResult) -> None:
    print_fields(result.dump(), without={"sources", "tokens", "labels"})


@click.command()
@click.argument("model")
@click.argument("data")
@overrides_argument
@click.option(
    "--out", required=True, metavar="DIR", callback=any_folder, help="A new folder, or one to go on with."
)
@click.option("--recipe", type=PATH, help="Ask its questions, not those that the model trained on.")
@click.option("--task", help="Whose questions to ask, where there are several.")
@click.option(
    "--id", "ids", multiple=True, metavar="COLUMN", help="A column to keep. Default: those named like an id."
)
@click.option("--keep-text", "keeps_text", is_flag=True, help="Add the column `state`: what the model read.")
@click.option(
    "--format",
    "output",
    type=click.Choice(["parquet", "jsonl", "csv"], case_sensitive=False),
    default="parquet",
    show_default=True,
)
@click.option("--actors", type=click.IntRange(min=1), help="Default: one a GPU; on CPU, two or more.")
@click.option(
    "--rows-per-file",
    type=click.IntRange(min=1),
    help="The unit of work, and so the most that an actor loses to an interruption. "
    f"Default: {ROWS_PER_FILE}, or {ROWS_PER_FILE_WITH_WORDS:,} for a version with words.",
)
@precision_option
@json_option
def score(
    out: Location,
    recipe: Path | None,
    actors: int | None,
    rows_per_file: int | None,
    as_json: bool,
    **asked: Any,
) -> None:
    """Answer a model's questions for every row of DATA: a file, folder, glob or URI.

    KEY=VALUE changes a key of the source, as in state=body or encoding=cp1252.
    Run it again to go on after an interruption.
    """
    from branchwise_pipelines.score.folder import ScoreFolder
    from branchwise_pipelines.score.plan import make_plan

    with keys_as_arguments():
        plan = make_plan(recipe=load_recipe(recipe) if recipe else None, out=out, **asked)
    folder = ScoreFolder.claim(out, plan, rows_per_file)
    if folder.is_finished():
        show(folder.finish(plan, scored_now=0), as_json)
        return
    from branchwise_pipelines.score import job

    show(job.score(plan, folder, actors), as_json)
