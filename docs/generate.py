"""Writes docs/reference/ from the click commands, and from the docstrings under the schemas' fields.

python docs/generate.py
"""

import ast
import dataclasses
import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from branchwise.contract import results
from branchwise.lifecycle.costs import CostsFile
from branchwise.lifecycle.policy import Policy, load_policy
from branchwise.lifecycle.results import comparison, evaluation, promises, versions
from branchwise_cli.main import branchwise
from branchwise_pipelines import clean, cluster, doctor, feedback, ingest, retrain, review, score, train
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_serve.client import http

FOLDER = Path(__file__).with_name("reference")
NOTICE = "Generated from the code by `docs/generate.py`. Part of [the reference](../reference.md)."

# What each command prints with --json. `decide` prints a response, and `submit` its command's result.
RESULTS: dict[str, Sequence[type]] = {
    "bench": [http.Benchmark],
    "calibrate": [evaluation.Evaluation],
    "check": [evaluation.CheckResult],
    "clean": [clean.Cleaning],
    "doctor": [doctor.Diagnosis],
    "evaluate": [evaluation.Evaluation],
    "feedback add": [feedback.OutcomesAdded],
    "feedback erase": [feedback.Erasure],
    "feedback estimate": [feedback.CostEstimate],
    "feedback records": [feedback.LoggedRecords],
    "feedback report": [feedback.LiveReport],
    "ingest": [ingest.IngestResult],
    "jobs list": [cluster.JobList],
    "jobs stop": [cluster.JobSummary],
    "models canary": [versions.CanaryStarted, http.CanaryReport, versions.CanaryStopped],
    "models compare": [comparison.ModelComparison],
    "models escalate": [evaluation.Evaluation, results.ModelResult],
    "models export": [versions.Exported],
    "models history": [versions.History],
    "models import": [results.ModelResult],
    "models list": [versions.VersionList],
    "models optimize": [comparison.Optimization],
    "models promote": [versions.Promotion],
    "models rollback": [versions.Rollback],
    "models show": [versions.VersionDetails],
    "retrain": [retrain.Retraining],
    "review": [review.ReviewResult],
    "run": [train.RunResult],
    "score": [score.ScoreResult],
    "serve": [http.Deployment],
    "snapshot": [versions.Snapshot],
    "thresholds": [promises.ThresholdsResult],
    "train": [train.TrainResult],
}
OTHER_RESULTS = (
    "`decide` prints [a response](../api.md). `submit` and `jobs logs` print the result of the job's command "
    "with its `job`, and `submit --detach` prints a [JobSummary](#jobsummary). A key with no meaning for a "
    "result is left out."
)
TYPE_NAMES = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    datetime: "date",
    list: "list",
    dict: "map",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def page(title: str, parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, [f"# {title}", NOTICE, *parts])) + "\n"


def commands(group: click.Group = branchwise, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    """Yields each command that is not a group, under its full name, such as `models promote`."""
    for name, command in sorted(group.commands.items()):
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def command_section(name: str, command: click.Command) -> Iterator[str]:
    context = click.Context(command, **command.context_settings)
    yield f"## {name}"
    yield f"`branchwise {name} {' '.join(command.collect_usage_pieces(context))}`"
    yield inspect.cleandoc(command.help or "")
    options = (option for option in command.params if isinstance(option, click.Option))
    # A hidden option has no help record.
    records = list(filter(None, (option.get_help_record(context) for option in options)))
    if records:
        yield table(["Option", "Meaning"], ([f"`{flags}`", meaning] for flags, meaning in records))
    if name in RESULTS:
        yield f"With `--json`: {', '.join(link(result, 'json.md') for result in RESULTS[name])}."


def is_schema(kind: Any) -> bool:
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def link(schema: type, file: str = "") -> str:
    return f"[{schema.__name__}]({file}#{schema.__name__.lower()})"


def list_fields(schema: type) -> dict[str, Any]:
    """Returns each key's type."""
    if issubclass(schema, BaseModel):
        return {key: field.annotation for key, field in schema.model_fields.items()}
    return get_type_hints(schema)


@cache
def descriptions(schema: type) -> dict[str, str]:
    """Returns the docstring under each field, inherited fields included. Python keeps none at run time."""
    described = {}
    for base in reversed(schema.__mro__):
        if not base.__module__.startswith("branchwise"):
            continue
        (definition,) = ast.parse(inspect.getsource(base)).body
        for field, following in pairwise(definition.body):
            match field, following:
                case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    described[key] = " ".join(text.split())
    return described


def type_name(kind: Any) -> str:
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is Annotated:
        return type_name(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (Union, UnionType):
        names = (type_name(argument) for argument in arguments if argument is not NoneType)
        return " or ".join(dict.fromkeys(names))
    if origin in (list, dict):
        item = type_name(arguments[-1])
        return TYPE_NAMES[origin] if item == "any" else f"{TYPE_NAMES[origin]} of {item}"
    return link(kind) if is_schema(kind) else TYPE_NAMES.get(kind, "any")


def find_schemas(kind: Any) -> Iterator[type]:
    if is_schema(kind):
        yield kind
        kinds = list_fields(kind).values()
    else:
        kinds = get_args(kind)
    for inner in kinds:
        yield from find_schemas(inner)


def shown_value(value: Any) -> str:
    is_plain = isinstance(value, str | int | float) or (
        isinstance(value, list) and value and isinstance(value[0], str)
    )
    if not is_plain:
        return ""
    return "`" + json.dumps(value).replace('"', "") + "`"


def shown_default(field: FieldInfo) -> str:
    return "required" if field.is_required() else shown_value(field.default)


def schema_sections(roots: Iterable[type], has_defaults: bool) -> Iterator[str]:
    """Yields a section for each schema under `roots`. One that extends another links to it."""
    schemas = list(dict.fromkeys(schema for root in roots for schema in find_schemas(root)))
    for schema in schemas:
        yield f"## {schema.__name__}"
        yield " ".join((schema.__doc__ or "").split())
        bases = [base for base in schema.__bases__ if base in schemas and len(list_fields(base)) > 1]
        for base in bases:
            yield f"It also has the keys of {link(base)}."
        inherited = {key for base in bases for key in list_fields(base)}
        rows = []
        for key, kind in list_fields(schema).items():
            if key not in inherited:
                default = [shown_default(schema.model_fields[key])] if has_defaults else []
                rows.append([f"`{key}`", type_name(kind), *default, descriptions(schema).get(key, "")])
        header = ["Key", "Type", "Default", "Meaning"] if has_defaults else ["Key", "Type", "Meaning"]
        yield table(header, rows)


def policy_rows(section: BaseModel, prefix: str = "") -> Iterator[list[str]]:
    """A policy's defaults are in a file and differ by section, so its keys are listed by their full paths."""
    for key, value in section:
        is_section = isinstance(value, BaseModel)
        default = "`null`" if value is None else shown_value(value)
        yield [f"`{prefix}{key}`", default, descriptions(type(section)).get(key, "")]
        if is_section:
            yield from policy_rows(value, f"{key}.")


def undescribed_keys() -> set[str]:
    roots = [Recipe, CostsFile, Policy, *(result for kinds in RESULTS.values() for result in kinds)]
    return {
        f"{schema.__name__}.{key}"
        for root in roots
        for schema in find_schemas(root)
        for key in list_fields(schema)
        if key not in descriptions(schema)
    }


def pages() -> dict[str, str]:
    """Returns each page's text, by its file's name."""
    sections = (part for name, command in commands() for part in command_section(name, command))
    by_command = ([f"`{name}`", ", ".join(map(link, kinds))] for name, kinds in RESULTS.items())
    result_sections = schema_sections((result for kinds in RESULTS.values() for result in kinds), False)
    policy_note = "A `--policy` file needs only its changes. `null` turns off a limit, and `off` a section."
    return {
        "commands.md": page("Commands", sections),
        "recipe.md": page("Recipe keys", schema_sections([Recipe], True)),
        "costs.md": page("Costs", schema_sections([CostsFile], True)),
        "policy.md": page(
            "Policy keys", [policy_note, table(["Key", "Default", "Meaning"], policy_rows(load_policy()))]
        ),
        "json.md": page(
            "Results as JSON", [table(["Command", "Result"], by_command), OTHER_RESULTS, *result_sections]
        ),
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file_name, text in pages().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8")
