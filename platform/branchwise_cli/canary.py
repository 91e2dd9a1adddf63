"""The command that tries a version out on live traffic."""

from typing import Any

import click

from branchwise.errors import InputError
from branchwise_cli.client import base_url, call
from branchwise_cli.output import json_option, print_json, print_table, report

DEFAULT_SHARE = 0.05
DEFAULT_ALIAS = "champion"


def _start(model: str, alias: str, share: float | None, shadow: bool) -> dict[str, Any]:
    from branchwise.model.manifest import Manifest
    from branchwise.registry.aliases import Aliases, Trial
    from branchwise.registry.versions import Registry

    version = (registry := Registry()).resolve(model)
    if registry.resolve(f"models:/{version.name}@{alias}").uri == version.uri:
        raise InputError(f"{version.uri} holds the alias {alias!r} already. Try out another version.")
    if not (Manifest.read(registry.fetch(version)).calibration or shadow):
        raise InputError(f"{version.uri} is not calibrated, so it may only be a --shadow.")
    trial = Trial(
        version=version.version, share=share or (1.0 if shadow else DEFAULT_SHARE), is_shadow=shadow
    )
    Aliases(registry, version.name).set_trial(alias, trial)
    return {"model": version.uri, "share": trial.share, "is_shadow": shadow}


def _show(label: str, url: str, as_json: bool) -> None:
    status = call(f"{url}/status")
    if not (found := [own for own in status["models"] if own["name"] == label]):
        raise InputError(f"{url} does not follow models:/{label}.")
    for alert in status["alerts"]:
        click.echo(f"Alert: {alert['message']}", err=True)
    trial = found[0]["canary"]
    if as_json:
        print_json({"model": found[0]["model"], "canary": trial})
    elif trial is None:
        click.echo(f"{url} is trying out no version beside {label}.", err=True)
    else:
        print_table([(key, value) for key, value in trial.items() if not isinstance(value, dict)])
        sides = {found[0]["model"]: trial["holder"], trial["model"]: trial["candidate"]}
        click.echo()
        print_table([("", *trial["holder"]), *((name, *side.values()) for name, side in sides.items())])


@click.command()
@click.argument("model")
@click.option(
    "--share",
    type=click.FloatRange(0, 1, min_open=True),
    help=f"Default: {DEFAULT_SHARE}, or 1 for a shadow.",
)
@click.option("--shadow", is_flag=True, help="Mirror requests to it, and reply from the alias's holder.")
@click.option("--stop", is_flag=True, help="End the trial.")
@click.option("--alias", help="Whose traffic it gets. Default: champion.")
@click.option(
    "--url",
    default="http://127.0.0.1:8000",
    show_default=True,
    callback=base_url,
    help="The endpoint to report on.",
)
@json_option
def canary(
    model: str, share: float | None, shadow: bool, stop: bool, alias: str | None, url: str, as_json: bool
) -> None:
    """Send a share of an alias's traffic to a version, given as models:/NAME/VERSION.

    With only a NAME, report its disagreement, latency and errors.
    """
    name = model.removeprefix("models:/").partition("/")[0].partition("@")[0]
    if stop:
        from branchwise.registry.aliases import Aliases
        from branchwise.registry.versions import Registry

        aliases = Aliases(Registry(), name)
        alias = alias or model.partition("@")[2] or DEFAULT_ALIAS
        trial = aliases.trial(alias)
        aliases.set_trial(alias, None)
        report({"stopped": trial and f"models:/{name}/{trial.version}"}, as_json)
    elif model.removeprefix("models:/") != name or share or shadow:
        report(_start(model, alias or DEFAULT_ALIAS, share, shadow), as_json)
    else:
        _show(f"{name}@{alias or DEFAULT_ALIAS}", url, as_json)
