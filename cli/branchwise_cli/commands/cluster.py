"""The commands for a cluster: snapshot, doctor, submit and jobs."""

from pathlib import Path

import click

from branchwise.cluster import session
from branchwise.errors import BranchwiseError
from branchwise.lifecycle.results.versions import Snapshot
from branchwise.storage.location import STORAGE_VARIABLE
from branchwise_cli.commands import data, models, quality, remote, train
from branchwise_cli.options import PATH, address_option, job_name, json_option, overrides_argument
from branchwise_cli.printing.basics import print_json, print_table, show
from branchwise_pipelines.cluster import JobList
from branchwise_pipelines.doctor import Diagnosis
from branchwise_pipelines.recipe.load import load_recipe

SUBMITTED = {
    "run": train.run,
    "train": train.train,
    "score": data.score,
    "evaluate": quality.evaluate,
    "promote": models.promote,
}
_COLUMNS = ("name", "command", "status", "started", "run_url")


@click.command()
@click.argument("backbone", metavar="HUB_ID[@REVISION]")
@click.option(
    "--storage", envvar=STORAGE_VARIABLE, required=True, metavar="URI", help=f"Default: {STORAGE_VARIABLE}."
)
@json_option
def snapshot(backbone: str, storage: str, as_json: bool) -> None:
    """Copy a backbone to the storage, for nodes that have no route to the hub.

    BACKBONE is a hub id, or chat:HUB_ID, or hub:HUB_ID, which is copied together with its base.
    """
    from branchwise.artifacts.published import snapshot

    with session.environment(**{STORAGE_VARIABLE: storage}):
        pinned, location = snapshot(backbone)
    show(Snapshot(backbone=pinned.name, revision=pinned.revision, snapshot=str(location)), as_json)


@click.command()
@click.argument("path", metavar="[RECIPE]", type=PATH, required=False)
@overrides_argument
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
        given = remote.get_typed_params(click.get_current_context())
        remote.follow(*remote.send(address, ["doctor"], doctor, given), as_json)
        return
    recipe = load_recipe(path, overrides) if path else None
    logical = "1" if logical_gpus or session.has_logical_gpus() else "0"
    with session.environment(**{session.LOGICAL_GPUS: logical}), session.connected():
        from branchwise_pipelines.doctor.checks import examine

        findings = examine(recipe, logical_gpus)
        is_skipped = smoke and not all(finding.passed for finding in findings)
        if smoke and not is_skipped:
            from branchwise_pipelines.doctor.smoke import smoke_test
            from branchwise_serve.app import ask_once

            findings += smoke_test(ask_once)
    failed = sum(not finding.passed for finding in findings)
    show(Diagnosis(passed=not failed, findings=findings), as_json)
    if failed:
        skipped = " The smoke run needs them." if is_skipped else ""
        raise BranchwiseError(f"{failed} of {len(findings)} checks failed.{skipped}")


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument(
    "arguments", metavar="[run|train|score|evaluate|promote] ARGUMENTS...", nargs=-1, required=True
)
@address_option(is_required=True)
@click.option("--name", callback=job_name, help="A run that is submitted again by its name resumes.")
@click.option("--storage", metavar="URI", help=f"Default: {STORAGE_VARIABLE} here, or else on the cluster.")
@click.option("--detach", is_flag=True, help="Return once the job is in.")
def submit(
    arguments: tuple[str, ...], address: str, name: str | None, storage: str | None, detach: bool
) -> None:
    """Run a command on a cluster. A recipe alone means `run`.

    The arguments are the command's own. Files on this machine are uploaded to the storage.
    """
    word, *rest = arguments if arguments[0] in SUBMITTED else ("run", *arguments)
    command = SUBMITTED[word]
    words = ["models", word] if word == "promote" else [word]
    context = command.make_context(word, rest, click.get_current_context())
    cluster, job_id = remote.send(address, words, command, remote.get_typed_params(context), name, storage)
    if detach:
        show(cluster.describe(job_id).summary, context.params["as_json"])
    else:
        remote.follow(cluster, job_id, context.params["as_json"], shows_name=True)


@click.group()
def jobs() -> None:
    """List, follow and stop submitted jobs. JOB is a name or an id."""


@jobs.command("list")
@address_option(is_required=True)
@click.option("--limit", type=click.IntRange(min=1), default=20, show_default=True, help="Of the latest.")
@json_option
def list_jobs(address: str, limit: int, as_json: bool) -> None:
    """The latest jobs, with their MLflow runs."""
    from branchwise_pipelines.cluster.submit import JobClient

    cluster = JobClient(address)
    all_jobs = cluster.all()
    listed = [cluster.describe(job.submission_id).summary for job in all_jobs[:limit]]
    if as_json:
        print_json(JobList(jobs=listed).dump())
    else:
        print_table([_COLUMNS, *([getattr(job, column) for column in _COLUMNS] for job in listed)])
    if len(all_jobs) > limit:
        click.echo(f"There are {len(all_jobs) - limit} more. Raise --limit.", err=True)


@jobs.command()
@click.argument("job")
@address_option(is_required=True)
@click.option("--follow", "-f", is_flag=True, help="Until the job ends, and exit with its status.")
@json_option
def logs(job: str, address: str, follow: bool, as_json: bool) -> None:
    """Print a job's log, and its result. With --json, the log goes to standard error."""
    from branchwise_pipelines.cluster.submit import JobClient

    cluster = JobClient(address)
    job_id = cluster.find(job)
    if follow:
        remote.follow(cluster, job_id, as_json, err=as_json)
    else:
        remote.show_log(cluster.logs(job_id), err=as_json)
        remote.show_result(cluster.describe(job_id), as_json)


@jobs.command()
@click.argument("job")
@address_option(is_required=True)
@json_option
def stop(job: str, address: str, as_json: bool) -> None:
    """Stop a job. Submitted again by its name, a run goes on from its last save."""
    from branchwise_pipelines.cluster.submit import JobClient

    cluster = JobClient(address)
    job_id = cluster.find(job)
    cluster.stop(job_id)
    show(cluster.describe(job_id).summary, as_json)
