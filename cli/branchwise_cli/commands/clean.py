"""The command that frees the disk."""

import sys

import click
from tqdm import tqdm

from branchwise_cli.options import json_option
from branchwise_cli.printing.basics import print_json, print_table
from branchwise_pipelines.clean import Cleaning


def _size(count: int) -> str:
    return str(tqdm.format_sizeof(count, "B")) if count >= 1000 else f"{count}B"


def _print_findings(result: Cleaning) -> None:
    print_table([(_size(item.bytes), item.location, item.reason) for item in result.unneeded])
    if result.unfinished:
        click.echo(
            "These runs have no version, and stay. To give one up, add --abandon and its folder's name."
        )
        print_table([(_size(item.bytes), item.location, item.reason) for item in result.unfinished])


@click.command()
@click.option("--yes", is_flag=True, help="Free it without asking.")
@click.option(
    "--abandon",
    "abandoned",
    multiple=True,
    metavar="RUN",
    help="Also free this run that has no version, with its checkpoint. Repeat it for several.",
)
@json_option
def clean(yes: bool, abandoned: tuple[str, ...], as_json: bool) -> None:
    """Show, and then free, what no version and no unfinished run needs.

    Outside a terminal, or with --json, it frees nothing unless you add --yes.
    """
    from branchwise_pipelines.clean import job

    def is_confirmed(found: Cleaning) -> bool:
        if as_json:
            return yes
        _print_findings(found)
        may_ask = bool(found.unneeded) and sys.stdin.isatty()
        return yes or (may_ask and click.confirm(f"Free {_size(found.bytes)}?", err=True))

    result = job.clean(abandoned, is_confirmed)
    if as_json:
        print_json(result.dump())
    elif not result.unneeded:
        click.echo("There is nothing to free.")
    elif result.freed:
        click.echo(f"Freed {_size(result.bytes)}.")
    else:
        click.echo(f"Nothing was removed. To remove these {_size(result.bytes)}, add --yes.")
