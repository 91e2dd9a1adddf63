"""Printing results, as JSON or for a person."""

import glob
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import click

from branchwise import runtime
from branchwise.errors import InputError
from branchwise.model.spec import Precision
from branchwise.storage import Place, is_uri, refuse_secret

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
precision_option = click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    default="auto",
    help="Auto is bf16 on a GPU, else fp32.",
)

_METRICS = ("questions", "accuracy", "majority", "letter_logits", "macro_f1", "nll", "brier", "ece")
_CUTS = {
    "tasks": "{}",
    "types": "{}",
    "option_counts": "{} options",
    "state_lengths": "{} characters",
    "slices": "{}",
    "turns": "turn {}",
}
_ONLY_IN_JSON = (
    "bins",
    "intervals",
    "letter_questions",
    "checks",
    "costs",
    "thresholds",
    "rules",
    "notes",
    "failed_rules",
)


def any_folder(context: click.Context, option: click.Parameter, value: str | None) -> Place | None:
    if value and Path(value).expanduser().is_file():
        raise click.BadParameter(f"{value} is a file. Give a folder.")
    return Place.at(value) if value is not None else None


def local_folder(context: click.Context, option: click.Parameter, value: str | None) -> Path | None:
    if value and is_uri(value):
        raise click.BadParameter("give a path, and not a URI.")
    return Path(place.location) if (place := any_folder(context, option, value)) else None


def existing_data(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value and not (is_uri(refuse_secret(value)) or glob.has_magic(value)):
        click.Path(exists=True).convert(value, option, context)
    return value


def web_address(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value and not value.startswith(("http://", "https://")):
        raise click.BadParameter("give the address of Ray's dashboard, as in http://127.0.0.1:8265")
    return value and refuse_secret(value).rstrip("/")


def address_option(is_required: bool = False, help: str = "The cluster's dashboard.") -> Any:
    """Only a command that always needs it takes it from the environment."""
    variable = "RAY_API_SERVER_ADDRESS" if is_required else None
    return click.option(
        "--address", required=is_required, envvar=variable, callback=web_address, metavar="URL", help=help
    )


@contextmanager
def keys_as_arguments() -> Iterator[None]:
    """A reader's message names a key of the source, which a command with no recipe takes as an argument."""
    try:
        yield
    except InputError as error:
        if "source's" not in str(error):
            raise
        raise InputError(f"{error} Here, give it as KEY=VALUE after the file.") from None


def print_json(document: Any) -> None:
    if runtime.JOB_VARIABLE in os.environ:
        click.echo(f"\n{runtime.RESULT_MARK}{json.dumps(document)}")
    else:
        click.echo(json.dumps(document, indent=2, ensure_ascii=False))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    return f"{value:.4f}" if isinstance(value, float) else "" if value is None else _printable(str(value))


def _printable(text: str) -> str:
    """Users' text must not break a line, or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def print_table(rows: Sequence[Sequence[Any]]) -> None:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def report(result: Mapping[str, Any], as_json: bool) -> None:
    """The plain fields, then the tables of metrics and costs where the result has them."""
    if as_json:
        return print_json(result)
    fields: list[tuple[str, Any]] = []
    for key, value in result.items():
        if key == "finer_temperatures":
            fields += [(f"temperature, {name}", temperature) for name, temperature in value.items()]
        elif key == "error_rate":  # or it would read as the model's own
            fields.append(("errors allowed in automatable", value))
        elif value is not None and key not in (*_METRICS, *_CUTS, *_ONLY_IN_JSON):
            fields += value.items() if isinstance(value, dict) else [(key, value)]
    print_table(fields)
    if "tasks" in result:
        groups = [("all", result)]
        for cut, label in _CUTS.items():
            parts = result.get(cut, {})
            groups += [(label.format(name), part) for name, part in parts.items() if len(parts) > 1]
        rows = [
            (name, *map(part.get, _METRICS), span(part["intervals"].get("accuracy"))) for name, part in groups
        ]
        click.echo()
        print_table([("", *_METRICS, "accuracy, 95%"), *rows])
    if cuts := result.get("thresholds"):
        click.echo()
        print_table([tuple(cuts[0]), *(tuple(cut.values()) for cut in cuts)])
    if costs := result.get("costs"):
        header = ("costs of", "questions", "cost", "95%", "top answer", "best constant", "actions")
        click.echo()
        print_table([header, *map(_cost_row, costs)])
    return None


def span(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else ""


def _cost_row(own: Mapping[str, Any]) -> tuple[Any, ...]:
    if "bands" in own:
        actions = [f"{band['action']} from {band['from']:.4g}" for band in own["bands"]]
        actions[-1] += f" (the probability of {own['probability_of']})"
    else:
        shares = sorted(own["actions"].items(), key=lambda pair: -pair[1])
        actions = [f"{name} {share:.0%}" for name, share in shares[:6]] + ["..."] * (len(shares) > 6)
    figures = own["cost"], span(own["interval"]), own["top_answer_cost"], own["best_constant_cost"]
    return own["question"], own["questions"], *figures, actions
