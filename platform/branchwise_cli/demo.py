"""The command that goes from nothing to a live endpoint."""

import json
import shlex

import click

from branchwise import runtime
from branchwise.errors import InputError
from branchwise_cli.client import call
from branchwise_cli.endpoint import DEFAULT_PORT, PORTS, log_file, stay_up
from branchwise_cli.output import print_json, report
from branchwise_pipelines import demo as demo_data
from branchwise_serve.routes import first_routes
from branchwise_serve.settings import ServeSettings


@click.command()
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--exit", "stop", is_flag=True, help="Stop after one answer.")
@click.option("--port", type=PORTS, help=f"Default: {DEFAULT_PORT}, or any free port if that is taken.")
@click.option("--resume", metavar="RUN", help="Go on with this run id from its last checkpoint.")
def demo(overrides: tuple[str, ...], stop: bool, port: int | None, resume: str | None) -> None:
    """Train, register and serve a model on synthetic support tickets."""
    recipe = demo_data.prepare(overrides)

    from branchwise_serve.app import claimable_port, serving

    claimable_port(port or 0)  # now, and not after minutes of training
    click.echo(f"The demo's tickets are synthetic. They and its recipe are in {recipe.data_root}.", err=True)
    with runtime.connected():
        from branchwise.registry.aliases import CHAMPION, Aliases
        from branchwise.registry.versions import Registry
        from branchwise_pipelines.run import run_recipe

        result = run_recipe(recipe, resume)
        report(result, as_json=False)
        # `run` has just applied the default policy. The demo serves its model whatever that said.
        version = (registry := Registry()).resolve(result["model"]).version
        aliases, reason = Aliases(registry, recipe.name), "The demo serves what it trained."
        aliases.promote(CHAMPION, version, aliases.holders.get(CHAMPION), reason, result["failed_rules"])
        if result["failed_rules"]:
            click.echo("The demo promotes it all the same, as `models promote --force` would.", err=True)
        if port is None:
            try:
                port = claimable_port(DEFAULT_PORT)
            except InputError:
                port = 0
        routes, port = first_routes([f"models:/{recipe.name}@{CHAMPION}"]), claimable_port(port)
        settings = ServeSettings(log=log_file(None, port))
        with serving(routes, port, settings) as (url, ingress):
            _show_one_answer(f"{url}/v1/systemone", json.dumps(demo_data.sample_request(recipe)))
            if not stop:
                stay_up(url, ingress, settings.log)


def _show_one_answer(url: str, body: str) -> None:
    click.echo()
    print_json(call(url, body))
    click.echo(f"\n{shlex.join(['curl', '-s', url, '-H', 'Content-Type: application/json', '-d', body])}\n")
