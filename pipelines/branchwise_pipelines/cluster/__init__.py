"""Getting work onto a cluster: jobs, their files, and helpers for Ray Data."""

from branchwise.lifecycle.results import Result


class JobSummary(Result):
    """A submitted job, with its MLflow run if it has begun one."""

    name: str
    job: str
    command: str
    status: str
    started: str
    run_id: str | None
    run_url: str | None
    exit_status: int | None


class JobList(Result):
    """A cluster's jobs, the latest first."""

    jobs: list[JobSummary]
