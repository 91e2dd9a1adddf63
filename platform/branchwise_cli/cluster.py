"""The commands that get a cluster ready."""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from branchwise import runtime
from branchwise.errors import BranchwiseError
from branchwise.storage import VARIABLE
from branchwise_cli import remote
from branchwise_cli.client import call
from branchwise_cli.output import address_option, json_option, print_json, print_table, report
from branchwise_pipelines.recipe_file import load_recipe


@click.command()
@click.argument("backbone", metavar="HUB_ID[@REVISION]")
@click.option("--storage", envvar=VARIABLE, required=True, metavar="URI", help=f"Default: {VARIABLE}.")
@json_option
def snapshot(backbone: str, storage: str, as_json: bool) -> None:
    """Copy a backbone to the storage, for nodes that have no route to the hub."""
    from branchwise.model.backbone import snapshot

    with runtime.environment(**{VARIABLE: storage}):
        pinned, place = snapshot(backbone)
    report({"backbone": pinned.name, "revision": pinned.revision, "snapshot": str(place)}, as_json)


def _served(model: str) -> str:
    """Beside any endpoint that the cluster has, under a route and a key of its own."""
    from branchwise_pipelines.doctor.trial import QUESTIONS, REQUEST
    from branchwise_serve.app import listening_at, serving
    from branchwise_serve.keys import parse_keys
    from branchwise_serve.routes import first_routes
    from branchwise_serve.settings import LOOPBACK, ServeSettings

    (host, port), key, routes = listening_at() or (LOOPBACK, 0), secrets.token_hex(), first_routes([model])
    settings = ServeSettings(host=host, key_digests=parse_keys([key], ""), max_replicas=1)
    with serving(routes, port, settings, routes[0].model.manifest.name) as (url, _):
        answer = call(f"{url}/v1/systemone", json.dumps(REQUEST), key)
    if answer["model"] != routes[0].model.name or answer["answers"].keys() != QUESTIONS.keys():
        raise BranchwiseError(f"Its answer was {answer}. See Serve's logs.")
    return "It answered a Choice, a Score and a Noul."


def _smoke() -> Iterator[Any]:
    from branchwise.locate import locate
    from branchwise_pipelines.doctor import trial
    from branchwise_pipelines.doctor.checks import checked

    click.echo("Training, registering and serving a tiny model", err=True)
    with ExitStack() as stack:
        yield (trained := checked("smoke", "train", lambda: stack.enter_context(trial.registered())))
        if trained.passed:
            yield checked("smoke", "parity", lambda: trial.parity(locate(trained.detail)))
            yield checked("smoke", "serve", lambda: _served(trained.detail))


def _show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(result)
    rows = [
        (own["node"], own["check"], "ok" if own["passed"] else "FAIL", own["detail"])
        for own in result["findings"]
    ]
    return print_table(rows)


@click.command()
@click.argument("path", metavar="[RECIPE]", type=click.Path(path_type=Path), required=False)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@address_option(help="The cluster's dashboard. Default: the Ray that other commands use.")
@click.option("--smoke", is_flag=True, help="Also train, register and serve a tiny model.")
@click.option("--logical-gpus", is_flag=True, help="Accept GPUs that Ray declares and the nodes lack.")
@json_option
def doctor(
    path: Path | None,
    overrides: tuple[str, ...],
    address: str | None,
    smoke: bool,
    logical_gpus: bool,
    as_json: bool,
) -> None:
    """Check every node, and that a recipe can run."""
    if address:
        given = remote.given_in(click.get_current_context())
        if (ended := remote.follow(*remote.send(address, ["doctor"], doctor, given)))["result"]:
            _show(ended["result"], as_json)
        return remote.exit_as(ended)
    recipe = load_recipe(path, overrides) if path else None
    logical = str(int(logical_gpus or runtime.has_logical_gpus()))
    with runtime.environment(**{runtime.LOGICAL_GPUS: logical}), runtime.connected():
        from branchwise_pipelines.doctor.checks import examine

        findings = examine(recipe, logical_gpus)
        is_skipped = smoke and not all(finding.passed for finding in findings)
        if smoke and not is_skipped:
            findings += _smoke()
    failed = sum(not finding.passed for finding in findings)
    _show({"passed": not failed, "findings": list(map(asdict, findings))}, as_json)
    if failed:
        raise BranchwiseError(
            f"{failed} of {len(findings)} checks failed." + " The smoke run needs them." * is_skipped
        )
    return None
