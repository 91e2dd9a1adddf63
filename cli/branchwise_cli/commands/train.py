"""The commands that train a model: run, train and demo."""

import json
import re
import shlex
from pathlib import Path

import click

from branchwise.artifacts.ref import CHAMPION, AliasRef
from branchwise.errors import InputError
from branchwise_cli.commands.serve import DEFAULT_PORT, PORTS, log_file, stay_up
from branchwise_cli.options import job_name, overrides_argument, recipe_command
from branchwise_cli.printing.basics import print_fields, print_json, print_lines, print_result, show
from branchwise_cli.printing.evaluations import print_questions, write_remarks
from branchwise_pipelines import demo as demo_data
from branchwise_pipelines.ingest.recipe_files import recipe_with_its_files
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train import RunResult
from branchwise_pipelines.train.driver.early import connected_to_train
from branchwise_serve.client.http import call
from branchwise_serve.control.routes import first_routes
from branchwise_serve.ports import claimable_port
from branchwise_serve.settings import ServeSettings

resume_option = click.option(
    "--resume", metavar="RUN", help="Go on with this run id from its last checkpoint."
)
name_option = click.option("--name", callback=job_name, help="Start the run of this name, or go on with it.")


@recipe_command
@resume_option
@name_option
def run(path: Path, overrides: tuple[str, ...], as_json: bool, resume: str | None, name: str | None) -> None:
    """Ingest, train, calibrate, evaluate and register."""
    recipe = recipe_with_its_files(path, overrides, is_resumed=resume is not None)
    with connected_to_train(recipe):
        from branchwise_pipelines.run import run_recipe

        result = run_recipe(recipe, resume, name)
    show(result, as_json)
    if not as_json:
        click.echo(f"Next: {_next_step(result, recipe)}")
    elif result.failed_rules:
        rules = "\n  ".join(result.failed_rules)
        click.echo(f"Warning: by the default policy, `models promote` would refuse it:\n  {rules}", err=True)


def _next_step(result: RunResult, recipe: Recipe) -> str:
    if result.promoted:
        return f"branchwise serve {AliasRef(recipe.name, str(recipe.promote_to))}"
    if mends := re.findall(r"Run `(branchwise thresholds .*)`", "\n".join(result.failed_rules)):
        return mends[0]
    if result.failed_rules and all("`branchwise thresholds`" in rule for rule in result.failed_rules):
        return f"branchwise thresholds {result.model} COSTS.yaml"
    if result.failed_rules:
        on_more_rows = f"branchwise models promote {result.model} --data FILE"
        return f"read the report, and mend the recipe. Or judge it on more rows: {on_more_rows}"
    return f"branchwise models promote {result.model}"


@print_result.register
def _run(result: RunResult) -> None:
    print_fields(
        {name: getattr(result, name) for name in ("model", "checkpoint", "dataset", "run_id", "report")}
    )
    click.echo()
    print_questions(result)
    click.echo()
    print_lines([*write_remarks(result), *result.summary()])


@recipe_command
@resume_option
@name_option
def train(
    path: Path, overrides: tuple[str, ...], as_json: bool, resume: str | None, name: str | None
) -> None:
    """Ingest if needed, then train a checkpoint."""
    recipe = recipe_with_its_files(path, overrides, is_resumed=resume is not None)
    with connected_to_train(recipe):
        from branchwise_pipelines.run import train_recipe

        show(train_recipe(recipe, resume, name), as_json)


@click.command()
@overrides_argument
@click.option("--exit", "stop", is_flag=True, help="Stop after one answer.")
@click.option("--port", type=PORTS, help=f"Default: {DEFAULT_PORT}, or any free port if that is taken.")
@resume_option
def demo(overrides: tuple[str, ...], stop: bool, port: int | None, resume: str | None) -> None:
    """Train, register and serve a model on synthetic support tickets."""
    recipe = demo_data.prepare(overrides)

    from branchwise_serve.ray.deploy import serving

    claimable_port(port or 0)  # now, and not after minutes of training
    click.echo(f"The demo's tickets are synthetic. They and its recipe are in {recipe.data_root}.", err=True)
    with connected_to_train(recipe):
        from branchwise_pipelines.run import run_recipe

        result = run_recipe(recipe, resume, champion_anyway="The demo serves what it trained.")
        show(result, as_json=False)
        if result.failed_rules:
            click.echo("The demo promotes it all the same, as `models promote --force` would.", err=True)
        if port is None:
            try:
                port = claimable_port(DEFAULT_PORT)
            except InputError:
                port = 0
        routes = first_routes([str(AliasRef(recipe.name, CHAMPION))])
        port = claimable_port(port)
        settings = ServeSettings(log=log_file(None, port))
        with serving(routes, port, settings) as (url, ingress):
            _show_one_answer(f"{url}/v1/systemone", json.dumps(demo_data.sample_request(recipe)))
            if not stop:
                stay_up(url, ingress, settings)


def _show_one_answer(url: str, body: str) -> None:
    click.echo()
    print_json(call(url, body))
    click.echo(f"\n{shlex.join(['curl', '-s', url, '-H', 'Content-Type: application/json', '-d', body])}\n")
