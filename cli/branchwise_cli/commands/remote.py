"""Running one of the commands as a job: its arguments are checked here, and what they name is sent along."""

import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from branchwise.cluster import session
from branchwise.contract.results import Result
from branchwise.errors import BranchwiseError, InputError
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.results.versions import Promotion
from branchwise.storage.home import who_am_i
from branchwise.storage.location import STORAGE_VARIABLE, Location
from branchwise_cli.printing.basics import print_fields, print_json, print_result
from branchwise_pipelines.doctor import Diagnosis
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.score import ScoreResult
from branchwise_pipelines.train import RunResult, TrainResult
from branchwise_serve.client.http import Deployment

if TYPE_CHECKING:
    from branchwise_pipelines.cluster.bundle import JobBundle
    from branchwise_pipelines.cluster.submit import JobClient, JobState


INTERRUPTED = 130
# By a job's first word.
_RESULTS: dict[str, type[Result]] = {
    "run": RunResult,
    "train": TrainResult,
    "score": ScoreResult,
    "evaluate": Evaluation,
    "models": Promotion,
    "doctor": Diagnosis,
    "serve": Deployment,
}


def _packed(given: dict[str, Any], bundle: "JobBundle") -> dict[str, Any]:
    """Returns the parameters as the job takes them. The commands agree on what theirs are called."""
    if "path" in given:
        recipe = load_recipe(given["path"], given.pop("overrides", ()))
        given["path"] = bundle.recipe(recipe)
    for name in given.keys() & {"out", "folder"}:
        if given[name].is_path:
            raise InputError(
                f"The cluster cannot write to {given[name]}. Give a URI such as s3://bucket/folder."
            )

    def override(text: str) -> str:
        key, _, value = text.partition("=")
        return f"{key}={bundle.function(value)}" if key == "function" else text

    ways = {
        "model": bundle.model,
        "models": lambda models: tuple(map(bundle.model, models)),
        "data": bundle.data,
        "policy": bundle.file,
        "recipe": lambda path: bundle.recipe(load_recipe(path), with_data=False),
        "overrides": lambda texts: tuple(map(override, texts)),
    }
    return {name: ways[name](value) if name in ways else value for name, value in given.items()}


def _arguments(command: click.Command, given: Mapping[str, Any]) -> list[str]:
    """Returns the command line that gives the command these parameters."""
    options, arguments = [], []
    for parameter in command.params:
        value = given.get(str(parameter.name))
        if value is None:
            continue
        if isinstance(value, dict):
            value = tuple("=".join(pair) for pair in value.items())
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(parameter, click.Argument):
                arguments.append(str(item))
            else:
                options.append(parameter.opts[0] if item is True else f"{parameter.opts[0]}={item}")
    return [*options, "--", *arguments]


def get_typed_params(context: click.Context) -> dict[str, Any]:
    """Returns what the user typed, less what only concerns the sending."""
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE and name != "address"
    }


def send(
    address: str,
    words: list[str],
    command: click.Command,
    given: dict[str, Any],
    name: str | None = None,
    storage: str | None = None,
    environment: Mapping[str, str] = {},
) -> tuple["JobClient", str]:
    from branchwise_pipelines.cluster.bundle import JobBundle
    from branchwise_pipelines.cluster.submit import JobClient

    jobs = JobClient(address)
    name = name or f"{words[-1]}-{uuid.uuid4().hex[:6]}"
    jobs.check_is_free(name)
    variables = {"BRANCHWISE_USER": who_am_i(), **environment}
    storage = storage or os.environ.get(STORAGE_VARIABLE)
    location = Location.at(storage) if storage else None
    if location:
        variables[STORAGE_VARIABLE] = str(location)
    with tempfile.TemporaryDirectory() as folder:
        given = _packed(given, JobBundle(Path(folder), location)) | {"name": name, "as_json": True}
        job_id = jobs.submit(name, [*words, *_arguments(command, given)], Path(folder), variables)
    click.echo(f"Submitted the job {name}.", err=True)
    return jobs, job_id


def show_log(text: str, err: bool) -> None:
    for line in text.splitlines():
        if line.strip() and not line.startswith(session.RESULT_MARK):
            click.echo(line.rstrip(), err=err)


def follow(jobs: "JobClient", job_id: str, as_json: bool, err: bool = True, shows_name: bool = False) -> None:
    """Shows the job's log as it comes, and then its result. If the job failed, this exits as it did."""
    unfinished = ""

    def show(text: str) -> None:
        nonlocal unfinished
        lines, _, unfinished = (unfinished + text).replace("\r", "\n").rpartition("\n")
        show_log(lines, err)

    try:
        jobs.follow(job_id, show)
    except (KeyboardInterrupt, BranchwiseError):
        click.echo(
            f"The job goes on. See: branchwise jobs logs {job_id} --follow --address {jobs.address}", err=True
        )
        raise
    show("\n")
    state = jobs.describe(job_id)
    job = state.summary
    show_result(state, as_json, **({"job": job.name} if shows_name else {}))
    if job.status != "succeeded":
        # A job that exited by itself has said why in its log.
        has_said = job.status == "stopped" or (job.exit_status or 0) > 0
        why = "" if has_said else f" {state.message}"
        click.echo(f"The job {job.name} {job.status}.{why}", err=True)
        raise SystemExit(INTERRUPTED if job.status == "stopped" else max(1, job.exit_status or 1))


def show_result(state: "JobState", as_json: bool, **more: str) -> None:
    """Prints a job's result, if it has one, as its command would have here."""
    if not state.result:
        return
    if as_json:
        print_json(state.result | more)
    else:
        print_fields(more)
        print_result(_RESULTS[state.summary.command].model_validate(state.result, extra="ignore"))
