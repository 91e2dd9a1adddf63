"""The registry's commands."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from branchwise.contract.content import as_text
from branchwise.errors import BranchwiseError, InputError
from branchwise_cli.judging import assessing, labelled, reading_options
from branchwise_cli.output import existing_data, json_option, local_folder, print_json, print_table, report

reason_option = click.option("--reason", help="Why, for the history.")


@click.group()
def models() -> None:
    """List, promote, roll back and move registered versions."""


def _test_figures(metrics: Mapping[str, float]) -> tuple[float | None, float | None, int | None]:
    count = metrics.get("test.questions")
    return metrics.get("test.accuracy"), metrics.get("test.ece"), None if count is None else int(count)


@models.command("list")
@json_option
def list_versions(as_json: bool) -> None:
    """Every version, with its aliases, its test metrics and the gate's latest verdict."""
    from branchwise.registry.versions import Registry

    versions = Registry().versions()
    if as_json:
        print_json({"models": [{"model": version.uri, **asdict(version)} for version in versions]})
    elif versions:
        rows = [(v.uri, v.aliases, v.created, *_test_figures(v.metrics), v.gate) for v in versions]
        print_table([("model", "aliases", "created", "accuracy", "ece", "questions", "gate"), *rows])
    else:
        click.echo("No model is registered yet. `branchwise run RECIPE` registers one.", err=True)


@models.command()
@click.argument("model")
@json_option
def show(model: str, as_json: bool) -> None:
    """One version: its backbone, temperature, metrics, run, questions and costs."""
    from branchwise.locate import locate
    from branchwise.registry.versions import Registry

    version = Registry().resolve(model)
    located = locate(version.uri)
    manifest, questions = located.manifest, located.questions.listing()
    result = {"model": version.uri, "backbone": manifest.spec.backbone.name, **asdict(version)}
    if as_json:
        return print_json(result | {"questions": questions, "manifest": manifest.model_dump(mode="json")})
    report(result, as_json)
    for name, question in questions.items():
        click.echo()
        parts = {key: as_text(part) for key, part in question.items() if part is not None}
        print_table([("question", name), *parts.items()])
    return None


def _model_name(given: str) -> tuple[str, str | None]:
    """And its alias, if it came as models:/NAME@ALIAS."""
    name, _, alias = given.removeprefix("models:/").partition("@")
    if "/" in name:
        raise InputError(f"Give the model's name, as in {name.partition('/')[0]}, and not a version.")
    return name, alias or None


def tell_verdict(result: Mapping[str, Any]) -> None:
    for note in result["notes"]:
        click.echo(note, err=True)
    if not result["passed"]:
        click.echo(f"{result['model']} fails these rules:", err=True)
    for rule in result["rules"]:
        if not rule["passed"]:
            click.echo(f"  {rule['name']}: {rule['detail']}", err=True)


@models.command()
@click.argument("model")
@click.option("--alias", default="champion", show_default=True, help="The alias to move.")
@click.option(
    "--policy", type=click.Path(path_type=Path), help="A YAML file that changes the default policy."
)
@click.option("--data", callback=existing_data, help="Judge on these, not the validation records.")
@reading_options
@click.option("--force", is_flag=True, help="Promote it even if rules fail. Needs --reason.")
@reason_option
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Give the verdict, and move nothing.")
@json_option
def promote(
    model: str,
    policy: Path | None,
    data: str | None,
    overrides: tuple[str, ...],
    task: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Point an alias at a version, given as models:/NAME/VERSION, if it passes the gate."""
    from branchwise.promotion.policy import load_policy

    rules = load_policy(policy)
    from branchwise.promotion import gate

    records = labelled(model, data, overrides, task)
    with assessing() as assessor:
        result = gate.promote(model, rules, data=records, assessor=assessor, **options)
    report(result, as_json)
    tell_verdict(result)
    if not (result["passed"] or result["promoted"]):
        raise BranchwiseError(
            f"The gate refuses {result['model']}. To overrule it, add --force --reason TEXT."
        )


@models.command()
@click.argument("name")
@click.option("--alias", help="The alias to move. Default: champion.")
@reason_option
@json_option
def rollback(name: str, alias: str | None, reason: str | None, as_json: bool) -> None:
    """Undo a model's latest promotion. Repeat it to go further back."""
    from branchwise.registry.aliases import CHAMPION, Aliases, check_names
    from branchwise.registry.versions import Registry

    name, named = _model_name(name)
    check_names(alias := alias or named or CHAMPION, reason)
    move = Aliases(Registry(), name).roll_back(alias, reason)
    result = {"model": f"models:/{name}/{move.version}", "alias": f"models:/{name}@{alias}"}
    report(result | {"undone": move.previous and f"models:/{name}/{move.previous}"}, as_json)


@models.command()
@click.argument("name")
@json_option
def history(name: str, as_json: bool) -> None:
    """Who moved a model's aliases, when and why."""
    from branchwise.registry.aliases import Aliases
    from branchwise.registry.versions import Registry

    name, alias = _model_name(name)
    moves = [
        move.model_dump(mode="json", exclude={"format_version", "is_pending"})
        for move in Aliases(Registry(), name).history(alias)
    ]
    if as_json:
        return print_json({"history": moves})
    columns = ("when", "who", "action", "alias", "previous", "version", "reason")
    return print_table([columns, *([move[column] for column in columns] for move in moves)])


@models.command()
@click.argument("model")
@click.argument("out", metavar="DIR", callback=local_folder)
@click.option(
    "--no-records", is_flag=True, help="Leave out the validation records, and the report that quotes data."
)
@json_option
def export(model: str, out: Path, no_records: bool, as_json: bool) -> None:
    """Write a version to a new folder, with checksums."""
    from branchwise.registry.transfer import export_version
    from branchwise.registry.versions import Registry

    report({"model": export_version(Registry(), model, out, not no_records).uri, "out": str(out)}, as_json)


@models.command("import")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@json_option
def import_folder(folder: Path, as_json: bool) -> None:
    """Register an export, or a checkpoint folder. No alias moves."""
    from branchwise.registry.transfer import import_version
    from branchwise.registry.versions import Registry

    report({"model": import_version(Registry(), folder).uri}, as_json)
