"""The command that retrains a model from its decision log."""

from pathlib import Path

import click

from branchwise.artifacts.ref import CHAMPION, ModelName
from branchwise.errors import BranchwiseError
from branchwise_cli.options import PATH, json_option, number_option, overrides_argument
from branchwise_cli.printing.basics import print_fields, print_lines, print_result, show
from branchwise_pipelines.retrain import DEFAULT_MIN_NEW, Retraining


@click.command()
@click.argument("name")
@overrides_argument
@click.option(
    "--decisions", metavar="DIR", help="The decision log. Default: the one that it was last served with."
)
@click.option(
    "--reviewed", "sheets", multiple=True, metavar="SHEET", help="Review sheets, as a file or a glob."
)
@click.option(
    "--policy", type=PATH, help="A YAML file that changes the default policy. Default: the last one."
)
@number_option(
    "--min-new", click.IntRange(min=1), DEFAULT_MIN_NEW, "The fewest new answers that are worth a pass."
)
@json_option
def retrain(
    name: str,
    overrides: tuple[str, ...],
    decisions: str | None,
    sheets: tuple[str, ...],
    policy: Path | None,
    min_new: int,
    as_json: bool,
) -> None:
    """Train the champion on what is new, judge the successor, and promote it.

    It is safe to repeat: with too little that is new it does nothing, and it finishes a pass that was killed.
    KEY=VALUE changes the pass's recipe.
    """
    model = ModelName.parse(name)
    if model.has_version or model.alias not in (None, CHAMPION):
        raise click.UsageError(
            f"Give the model's name, as in {model.name}. A pass goes on from its champion."
        )
    from branchwise_pipelines.retrain import job

    result = job.retrain(model.name, job.Given(decisions, sheets, policy, min_new, overrides))
    show(result, as_json)
    if result.outcome == "refused":
        raise BranchwiseError(result.message)


@print_result.register
def _retraining(result: Retraining) -> None:
    if result.report:
        print_fields(result.dump(), without={"outcome", "message", "failed_rules"})
    print_lines(
        result.failed_rules if result.outcome == "refused" else [*result.failed_rules, result.message]
    )
