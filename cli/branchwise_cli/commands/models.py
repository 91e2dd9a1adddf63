"""The registry's commands."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, get_args

import click

from branchwise.artifacts.ref import CHAMPION, ModelName
from branchwise.contract.json import as_text
from branchwise.errors import BranchwiseError
from branchwise.lifecycle.results.comparison import Optimization
from branchwise.lifecycle.results.versions import Exported, History, Rollback, VersionDetails, VersionList
from branchwise.model.spec import Precision
from branchwise_cli.commands.compare import compare
from branchwise_cli.options import (
    PATH,
    GivenData,
    base_url,
    json_option,
    local_folder,
    number_option,
    takes_data,
)
from branchwise_cli.printing.basics import (
    name_accuracy,
    print_fields,
    print_lines,
    print_result,
    print_table,
    show,
)
from branchwise_pipelines.optimize import DEFAULT_MAX_LOSS
from branchwise_pipelines.score import open_predictor
from branchwise_serve.client.http import CanaryReport, canary_report

DEFAULT_SHARE = 0.05

reason_option = click.option("--reason", help="Why, for the record.")


def gate_options(function: Callable[..., Any]) -> Callable[..., Any]:
    policy = click.option("--policy", type=PATH, help="A YAML file that changes the default policy.")
    data = takes_data(click.option, "--data", help="Judge on these, not the validation records.")
    force = click.option("--force", is_flag=True, help="Go ahead even if rules fail. Needs --reason.")
    return policy(data(force(reason_option(function))))


@contextmanager
def _gate(
    model: str, policy: Path | None, data: GivenData, is_shadow: bool = False, **options: Any
) -> Iterator[Any]:
    from branchwise.lifecycle.policy import load_policy

    rules = load_policy(policy)
    from branchwise.lifecycle.promote import Gate

    records = data.labelled(model)
    with nullcontext() if is_shadow else open_predictor() as predictor:
        yield Gate(rules, data=records, predictor=predictor, **options)


@click.group()
def models() -> None:
    """List, compare, optimise, promote, roll back and move registered versions."""


models.add_command(compare)


@models.command("list")
@json_option
def list_versions(as_json: bool) -> None:
    """Every version, with its aliases, its test metrics and the gate's latest verdict."""
    from branchwise.lifecycle import versions

    show(versions.list_versions(), as_json)


@print_result.register
def _versions(result: VersionList) -> None:
    if not result.models:
        click.echo("No model is registered yet. `branchwise run RECIPE` registers one.", err=True)
        return
    rows: list[Sequence[Any]] = [("model", "aliases", "created", "accuracy", "ece", "cases", "gate")]
    for version in result.models:
        metrics = version.metrics
        count = metrics.get("test.questions") or metrics.get("test.agreement_questions")
        figures = (metrics.get("test.accuracy"), metrics.get("test.ece"), int(count) if count else None)
        rows.append((version.model, version.aliases, version.created, *figures, version.gate or "not judged"))
    agreements = [version.metrics.get("test.agreement") for version in result.models]
    if any(agreement is not None for agreement in agreements):
        rows = [(*row, cell) for row, cell in zip(rows, ["agreement", *agreements], strict=True)]
    print_table(rows)


@models.command("show")
@click.argument("model")
@json_option
def show_version(model: str, as_json: bool) -> None:
    """One version: its backbone, temperature, metrics, run, questions and costs."""
    from branchwise.lifecycle import versions

    show(versions.describe_version(model), as_json)


@print_result.register
def _version(result: VersionDetails) -> None:
    manifest = result.manifest
    first = {
        "model": result.model,
        "backbone": result.backbone,
        "layers": manifest["spec"].get("layers"),
        "precision": manifest.get("precision"),
        "first tier": "words" if manifest.get("words") else None,
        "parent": manifest["lineage"]["parent"],
        "teachers": manifest["lineage"].get("teachers"),
        "escalates to": manifest.get("escalation", {}).get("to"),
    }
    print_fields(first | result.dump(), without={"questions", "manifest"})
    for name, question in result.questions.items():
        click.echo()
        parts = {key: as_text(part) for key, part in question.items() if part is not None}
        print_table([("question", name), *parts.items()])


@models.command()
@click.argument("model")
@click.option("--alias", default=CHAMPION, show_default=True, help="The alias to move.")
@gate_options
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Give the verdict, and move nothing.")
@json_option
def promote(model: str, is_dry_run: bool, as_json: bool, **options: Any) -> None:
    """Point an alias at a version, given as models:/NAME/VERSION, if it passes the gate."""
    with _gate(model, **options) as gate:
        result = gate.promote(model, is_dry_run)
    show(result, as_json)
    if result.explanation:
        click.echo(result.explanation, err=True)
    if not (result.passed or result.promoted):
        raise BranchwiseError(f"The gate refuses {result.model}. To overrule it, add --force --reason TEXT.")


@models.command()
@click.argument("model")
@takes_data()
@number_option(
    "--max-loss",
    click.FloatRange(0, 100),
    DEFAULT_MAX_LOSS,
    "The points of accuracy that the successor may lose.",
)
@click.option(
    "--layers",
    type=click.IntRange(1),
    multiple=True,
    help="A depth to try; repeat it for several. Default: 5/6, 2/3, 1/2 and 1/3 of the layers.",
)
@number_option(
    "--steps", click.IntRange(0), 200, "The most training steps to distil each depth. 0 trains nothing."
)
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Show the trials, and store nothing.")
@json_option
def optimize(model: str, data: GivenData, as_json: bool, **options: Any) -> None:
    """Find the fastest precision, depth and words tier on this machine that keep a model's accuracy.

    A registered version gets a successor, and any other model a new folder. No alias moves.
    """
    from branchwise_pipelines.optimize.search import optimize

    show(optimize(model, data.labelled(model), **options), as_json)


@print_result.register
def _optimization(result: Optimization) -> None:
    right = name_accuracy(result)
    header = ("layers", "precision", "words", "records/s", "speed", right, "points lost", "lost, 95%")
    rows: list[Sequence[Any]] = [(*header, "nll", "ece", "")]
    for index, trial in enumerate(result.trials):
        marks = {
            "parent": index == 0,
            "distilled": trial.is_recovered,
            "loses too much": trial.loss > result.max_loss,
            "worse calibrated": trial.is_worse_calibrated,
            "chosen": index == result.chosen,
        }
        speed = (f"{trial.records_a_second:,.1f}", f"{trial.speed_up:.2f}x")
        interval = " to ".join(f"{end:.1f}" for end in trial.loss_interval or ())
        loss = (f"{trial.loss:.2f}", interval) if index else ("", "")
        figures = (*speed, trial.accuracy, *loss, trial.nll, trial.ece)
        form = (trial.layers, trial.precision, f"{trial.words_alone:.0%}" if trial.words else "")
        rows.append((*form, *figures, [mark for mark in marks if marks[mark]]))
    print_table(rows)
    click.echo()
    if result.chosen is not None and (shares := result.trials[result.chosen].words):
        answered = [(name, f"{share:.1%}", f"{1 - share:.1%}") for name, share in shares.items()]
        print_table([("question", "by the words", "goes on"), *answered])
        click.echo()
    tested = {
        f"test, {name}": f"{right} {figures.accuracy:.4f}, ece {figures.ece:.4f}"
        for name, figures in result.test.items()
    }
    stored = "nothing" if result.model == result.parent else result.model
    limits = {"held-out questions": result.questions, "points allowed": f"{result.max_loss:g}"}
    print_fields({"stored": stored} | limits | tested)


@models.command()
@click.argument("model")
@takes_data(required=False)
@click.option(
    "--to", metavar="MODEL", help="The larger model, or an endpoint's URL. Default: the one that it has."
)
@number_option("--share", click.FloatRange(0, 1), help="The share to escalate. Default: 0.1.")
@number_option(
    "--accuracy", click.FloatRange(0, 1), help="In place of --share: the accuracy that the pair should reach."
)
@number_option(
    "--confidence",
    click.FloatRange(0.5, 1, max_open=True),
    help="With which --accuracy must hold on new traffic. The default is 0.95.",
)
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    help="The larger model's precision. Auto is its own. Default: as before, or auto with --to.",
)
@click.option("--stop", is_flag=True, help="Escalate no more. DATA is only for fitting its promises again.")
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Show the pair's figures, and store nothing.")
@json_option
def escalate(model: str, data: GivenData, stop: bool, as_json: bool, **options: Any) -> None:
    """Have a larger model answer what this one is unsure of, finds off-topic or never trained on.

    A checkpoint folder is updated in place; a registered version gets a new version.
    Of an ingested data set, the calibration split is used.
    """
    if options["share"] is not None and options["accuracy"] is not None:
        raise click.UsageError("Give --share or --accuracy, not both.")
    if (stop and any(options.values())) or not (stop or data.location):
        raise click.UsageError("Give DATA to choose the threshold on, or --stop with no other option.")
    from branchwise.lifecycle.escalate import set_escalation, stop_escalating

    records = data.labelled(model)
    show(stop_escalating(model, records) if stop else set_escalation(model, records, **options), as_json)


@models.command()
@click.argument("name")
@click.option("--alias", help="The alias to move. Default: champion.")
@reason_option
@json_option
def rollback(name: str, alias: str | None, reason: str | None, as_json: bool) -> None:
    """Undo a model's latest promotion. Repeat it to go further back."""
    from branchwise.lifecycle import versions

    show(versions.roll_back(name, alias, reason), as_json)


@print_result.register
def _rollback(result: Rollback) -> None:
    print_fields(result.dump(), without={"notes"})
    print_lines(result.notes)


@models.command()
@click.argument("name")
@json_option
def history(name: str, as_json: bool) -> None:
    """Who moved a model's aliases, when and why."""
    from branchwise.lifecycle import versions

    show(versions.history(name), as_json)


@print_result.register
def _history(result: History) -> None:
    columns = ("when", "who", "action", "alias", "previous", "version", "reason")
    print_table([columns, *([move[column] for column in columns] for move in result.history)])


@models.command()
@click.argument("model")
@click.argument("out", metavar="DIR", callback=local_folder)
@click.option(
    "--records/--no-records",
    help="Include the validation records, which the gate judges on, and the report that quotes them.",
)
@click.option("--onnx", is_flag=True, help="Write a folder that Decider answers from without torch.")
@json_option
def export(model: str, out: Path, records: bool, onnx: bool, as_json: bool) -> None:
    """Write a version to a new folder, with checksums."""
    if onnx:
        if records:
            raise click.UsageError("An ONNX export holds no records. Give --onnx or --records.")
        from branchwise.lifecycle.onnx import export_onnx

        show(Exported(model=export_onnx(model, out).uri, out=str(out)), as_json)
        return
    from branchwise.registry.transfer import export_version
    from branchwise.registry.versions import Registry

    version = export_version(Registry(), model, out, records)
    show(Exported(model=version.uri, out=str(out)), as_json)


@models.command("import")
@click.argument("source")
@json_option
def import_model(source: str, as_json: bool) -> None:
    """Register an export, a checkpoint folder, chat:HUB_ID or hub:HUB_ID. No alias moves."""
    from branchwise.lifecycle import versions

    show(versions.import_model(source), as_json)


@models.command()
@click.argument("model")
@number_option(
    "--share", click.FloatRange(0, 1, min_open=True), help=f"Default: {DEFAULT_SHARE}, or 1 for a shadow."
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
@gate_options
@json_option
def canary(
    model: str,
    share: float | None,
    shadow: bool,
    stop: bool,
    alias: str | None,
    url: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Send a share of an alias's traffic to a version, given as models:/NAME/VERSION, if it passes the gate.

    With only a NAME, report its disagreement, latency and errors.
    """
    named = ModelName.parse(model)
    is_report = not (stop or named.has_version or named.alias or share or shadow)
    if (is_report or stop or shadow) and (options["policy"] or any(options["data"])):
        raise click.UsageError(
            "--policy and --data are for the gate, which judges only a canary that answers."
        )
    if is_report:
        label = f"{named.name}@{alias or CHAMPION}"
        result = canary_report(url, label)
        if result.canary or as_json:
            show(result, as_json)
        else:
            click.echo(f"{url} is trying out no version beside {label}.", err=True)
        return
    if stop:
        from branchwise.lifecycle.versions import stop_canary

        show(stop_canary(named.name, alias or named.alias or CHAMPION), as_json)
        return
    share = share or (1.0 if shadow else DEFAULT_SHARE)
    with _gate(model, is_shadow=shadow, alias=alias or CHAMPION, **options) as gate:
        started = gate.start_canary(model, share, shadow)
    show(started, as_json)
    if not (shadow or started.failed_rules):
        click.echo(f"{started.model} passes the gate.", err=True)


@print_result.register
def _canary(result: CanaryReport) -> None:
    figures = result.canary
    assert figures
    print_table([(key, value) for key, value in figures.items() if not isinstance(value, dict)])
    sides = {result.model: figures["holder"], figures["model"]: figures["candidate"]}
    click.echo()
    print_table([("", *figures["holder"]), *((name, *side.values()) for name, side in sides.items())])
