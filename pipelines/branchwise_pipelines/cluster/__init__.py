"""Getting work onto a cluster: jobs, their files, and helpers for Ray Data."""

from branchwise.lifecycle.results import Result


class JobSummary(Result):
    name: str
    job: str
    command: str
    status: str
    started: str
    run_id: str | None
    run_url: str | None
    exit_status: int | None


class JobList(Result):
    jobs: list[JobSummary]
