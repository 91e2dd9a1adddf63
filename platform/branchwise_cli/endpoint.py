"""The commands that end with a live endpoint."""

import json
import shlex
import signal
import urllib.request
from contextlib import suppress
from typing import Any

import click

from branchwise import runtime
from branchwise.contract.content import validated
from branchwise.errors import InputError
from branchwise.locate import locate
from branchwise.model.spec import DEFAULT_ENGINE, DEFAULT_PACK_TOKENS, EngineSettings
from branchwise_cli.output import precision_option, print_json, report
from branchwise_pipelines import demo as demo_data

DEFAULT_PORT = 8000
PORTS = click.IntRange(0, 65535)


def _stay_up(url: str) -> None:
    click.echo(f"Serving at {url}. Press Ctrl-C to stop.", err=True)
    with suppress(KeyboardInterrupt):
        while True:
            signal.pause()


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--port", type=PORTS, default=DEFAULT_PORT, show_default=True, help="0 takes any free port.")
@click.option(
    "--max-replicas", type=click.IntRange(min=1), help="Of each model. Default: one a GPU or 4 cores."
)
@click.option(
    "--pack-tokens",
    type=click.IntRange(min=1),
    default=DEFAULT_PACK_TOKENS,
    show_default=True,
    help="The token budget of one forward pass.",
)
@click.option("--cache-mb", type=click.FloatRange(min=0), help="Each replica's prefix cache. 0 turns it off.")
@precision_option
def serve(models: tuple[str, ...], port: int, max_replicas: int | None, **engine: Any) -> None:
    """Serve models on 127.0.0.1. The first also answers to jev-latest."""
    from branchwise_serve.app import claimable_port, serving

    settings = validated(EngineSettings, engine)
    port, found = claimable_port(port), [locate(model) for model in models]
    with runtime.connected(), serving(found, port, settings, max_replicas) as url:
        _stay_up(url)


@click.command()
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--exit", "stop", is_flag=True, help="Stop after one answer.")
@click.option("--port", type=PORTS, help=f"Default: {DEFAULT_PORT}, or any free port if that is taken.")
def demo(overrides: tuple[str, ...], stop: bool, port: int | None) -> None:
    """Train, register and serve a model on synthetic support tickets."""
    recipe = demo_data.prepare(overrides)

    from branchwise_serve.app import claimable_port, serving

    claimable_port(port or 0)  # now, and not after minutes of training
    click.echo(f"The demo's tickets are synthetic. They and its recipe are in {recipe.data_root}.", err=True)
    with runtime.connected():
        from branchwise.registry.aliases import CHAMPION, Aliases, Move
        from branchwise.registry.versions import Registry
        from branchwise_pipelines.run import run_recipe

        result = run_recipe(recipe)
        report(result, as_json=False)
        # `run` has just applied the default policy. The demo serves its model whatever that said.
        registry, failed = Registry(), result["failed_rules"]
        aliases = Aliases(registry, recipe.name)
        aliases.move(
            Move(
                action="force" if failed else "promote",
                alias=CHAMPION,
                version=registry.resolve(result["model"]).version,
                previous=aliases.holders.get(CHAMPION),
                reason="The demo serves what it trained.",
                failed_rules=failed,
            )
        )
        if port is None:
            try:
                port = claimable_port(DEFAULT_PORT)
            except InputError:
                port = 0
        champion = locate(f"models:/{recipe.name}@champion")
        with serving([champion], claimable_port(port), DEFAULT_ENGINE) as url:
            _show_one_answer(f"{url}/v1/systemone", json.dumps(demo_data.sample_request(recipe)))
            if not stop:
                _stay_up(url)


def _show_one_answer(url: str, body: str) -> None:
    request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        click.echo()
        print_json(json.load(response))
    click.echo(f"\n{shlex.join(['curl', '-s', url, '-H', 'Content-Type: application/json', '-d', body])}\n")
