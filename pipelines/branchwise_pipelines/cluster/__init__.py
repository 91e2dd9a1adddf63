"""Getting work onto a cluster: jobs, their files, and helpers for Ray Data."""

from branchwise.contract.results import Result


class JobSummary(Result):
    """A submitted job, with its MLflow run if it has begun one."""

    name: str
    """The job's name."""
    job: str
    """Ray's id for the job."""
    command: str
    """The command that it runs."""
    status: str
    """Its status in Ray."""
    started: str
    """When it started."""
    run_id: str | None
    """The id of its MLflow run, if it has one."""
    run_url: str | None
    """A link to that run."""
    exit_status: int | None
    """The command's exit status, once it has ended."""


class JobList(Result):
    """A cluster's jobs, the latest first."""

    jobs: list[JobSummary]
    """The latest jobs."""
