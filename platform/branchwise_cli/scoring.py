"""The command that scores files offline."""

from pathlib import Path
from typing import Any

import click

from branchwise import runtime
from branchwise.storage import Place
from branchwise_cli.output import any_folder, json_option, keys_as_arguments, precision_option, report
from branchwise_pipelines.recipe_file import load_recipe

ROWS_PER_FILE = 500


@click.command()
@click.argument("model")
@click.argument("data")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--out", required=True, metavar="DIR", callback=any_folder, help="A new folder, or one to go on with."
)
@click.option(
    "--recipe",
    type=click.Path(path_type=Path),
    help="Ask its questions, not those that the model trained on.",
)
@click.option("--task", help="Whose questions to ask, where there are several.")
@click.option(
    "--id", "ids", multiple=True, metavar="COLUMN", help="A column to keep. Default: those named like an id."
)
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
    default=ROWS_PER_FILE,
    show_default=True,
    help="The unit of work, and so the most that an actor loses to an interruption.",
)
@precision_option
@json_option
def score(
    out: Place, recipe: Path | None, actors: int | None, rows_per_file: int, as_json: bool, **asked: Any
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
        return report(folder.finish(plan, scored_now=0), as_json)
    with runtime.connected(runs_actor_pools=True):
        from branchwise_pipelines.score import job

        return report(job.score(plan, folder, actors), as_json)
