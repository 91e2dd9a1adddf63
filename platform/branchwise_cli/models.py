"""The registry's commands."""

from dataclasses import asdict

import click

from branchwise_cli.output import json_option, print_json, print_table, report


@click.group()
def models() -> None:
    """List, show and promote registered versions."""


@models.command("list")
@json_option
def list_versions(as_json: bool) -> None:
    """Every version, with its aliases and test metrics."""
    from branchwise.registry import Registry

    versions = Registry().versions()
    if as_json:
        print_json({"models": [{"model": version.uri, **asdict(version)} for version in versions]})
    elif versions:
        rows = [
            (v.uri, v.aliases, v.created, v.metrics.get("test.accuracy"), v.metrics.get("test.ece"))
            for v in versions
        ]
        print_table([("model", "aliases", "created", "accuracy", "ece"), *rows])
    else:
        click.echo("No model is registered yet. `branchwise run RECIPE` registers one.", err=True)


@models.command()
@click.argument("model")
@json_option
def show(model: str, as_json: bool) -> None:
    """One version: its backbone, temperature, metrics and run."""
    from branchwise.model.manifest import Manifest
    from branchwise.registry import Registry

    registry = Registry()
    version = registry.resolve(model)
    manifest = Manifest.read(registry.fetch(version))
    result = {"model": version.uri, "backbone": manifest.spec.backbone.name, **asdict(version)}
    report(result | {"manifest": manifest.model_dump(mode="json")} if as_json else result, as_json)


@models.command()
@click.argument("model")
@click.option("--alias", default="champion", show_default=True, help="The alias to move.")
@json_option
def promote(model: str, alias: str, as_json: bool) -> None:
    """Point an alias at a version, given as models:/NAME/VERSION."""
    from branchwise.registry import Registry

    version = Registry().promote(model, alias)
    report({"model": version.uri, "alias": f"models:/{version.name}@{alias}"}, as_json)
