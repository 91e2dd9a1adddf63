"""The commands that submit and manage jobs on a cluster."""

from typing import Any

import click

from branchwise.storage import VARIABLE
from branchwise_cli import judging, models, recipes, remote, scoring
from branchwise_cli.output import address_option, json_option, print_json, print_table, report

SUBMITTED = {
    "run": recipes.run,
    "train": recipes.train,
    "score": scoring.score,
    "evaluate": judging.evaluate,
    "promote": models.promote,
}
_COLUMNS = ("name", "command", "status", "started", "run_url")


def _summary(job: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in job.items() if key not in ("message", "result")}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument(
    "arguments", metavar="[run|train|score|evaluate|promote] ARGUMENTS...", nargs=-1, required=True
)
@address_option(is_required=True)
@click.option("--name", callback=recipes.job_name, help="A run that is submitted again by its name resumes.")
@click.option("--storage", metavar="URI", help=f"Default: {VARIABLE} here, or else on the cluster.")
@click.option("--detach", is_flag=True, help="Return once the job is in.")
def submit(
    arguments: tuple[str, ...], address: str, name: str | None, storage: str | None, detach: bool
) -> None:
    """Run a command on a cluster. A recipe alone means `run`.

    The arguments are the command's own. Files on this machine are uploaded to the storage.
    """
    word, *rest = arguments if arguments[0] in SUBMITTED else ("run", *arguments)
    command, words = SUBMITTED[word], ["models"] * (word == "promote") + [word]
    context = command.make_context(word, rest, click.get_current_context())
    cluster, job_id = remote.send(address, words, command, remote.given_in(context), name, storage)
    if detach:
        return report(_summary(cluster.describe(job_id)), context.params["as_json"])
    ended = remote.follow(cluster, job_id)
    if ended["result"]:
        report(ended["result"] | {"job": ended["name"]}, context.params["as_json"])
    return remote.exit_as(ended)


@click.group()
def jobs() -> None:
    """List, follow and stop submitted jobs. JOB is a name or an id."""


@jobs.command("list")
@address_option(is_required=True)
@click.option("--limit", type=click.IntRange(min=1), default=20, show_default=True, help="Of the latest.")
@json_option
def list_jobs(address: str, limit: int, as_json: bool) -> None:
    """The latest jobs, with their MLflow runs."""
    from branchwise_pipelines.jobs.client import Jobs

    found = (cluster := Jobs(address)).all()
    listed = [_summary(cluster.describe(job.submission_id)) for job in found[:limit]]
    if as_json:
        print_json({"jobs": listed})
    else:
        print_table([_COLUMNS, *([job[column] for column in _COLUMNS] for job in listed)])
    if len(found) > limit:
        click.echo(f"There are {len(found) - limit} more. Raise --limit.", err=True)


@jobs.command()
@click.argument("job")
@address_option(is_required=True)
@click.option("--follow", "-f", is_flag=True, help="Until the job ends, and exit with its status.")
@json_option
def logs(job: str, address: str, follow: bool, as_json: bool) -> None:
    """Print a job's log, and its result. With --json, the log goes to standard error."""
    from branchwise_pipelines.jobs.client import Jobs

    job_id = (cluster := Jobs(address)).find(job)
    if not follow:
        remote.show_log(cluster.logs(job_id), err=as_json)
    found = remote.follow(cluster, job_id, err=as_json) if follow else cluster.describe(job_id)
    if found["result"]:
        report(found["result"], as_json)
    if follow:
        remote.exit_as(found)


@jobs.command()
@click.argument("job")
@address_option(is_required=True)
@json_option
def stop(job: str, address: str, as_json: bool) -> None:
    """Stop a job. Submitted again by its name, a run goes on from its last save."""
    from branchwise_pipelines.jobs.client import Jobs

    cluster = Jobs(address)
    cluster.stop(job_id := cluster.find(job))
    report(_summary(cluster.describe(job_id)), as_json)
