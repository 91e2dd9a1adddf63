"""Submitting, following and stopping jobs. No secret is sent: the nodes have their own."""

import asyncio
import json
import os
import re
import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from branchwise.cluster import ray_compat, session
from branchwise.errors import BranchwiseError, InputError, suggest
from branchwise_pipelines.cluster import JobSummary

PACKAGES = ("branchwise", "branchwise_cli", "branchwise_pipelines", "branchwise_serve")
NAME_KEY = "branchwise.name"
COMMAND_KEY = "branchwise.command"
# Ray's default of 3 would kill a run before it has told MLflow and let go of its lock.
SECONDS_TO_STOP = 45

_RUN_LINK = re.compile(r"^MLflow run: (\S*?(\w+))$", re.MULTILINE)


@dataclass(frozen=True)
class JobState:
    summary: JobSummary
    message: str | None
    """Ray's own words on its status."""
    result: Any
    """The JSON that its command printed, if it got that far."""


class JobClient:
    """Branchwise's jobs on one cluster, through Ray's Jobs API."""

    def __init__(self, address: str) -> None:
        self.address = address
        ray_compat.silence_job_client()
        # Ray lets RAY_ADDRESS override an address that it is given, and this override that.
        with self._reported(), session.environment(RAY_API_SERVER_ADDRESS=address):
            self._client = JobSubmissionClient(address)

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"{self.address} needs its token, and this machine has none or a wrong one. Set "
                "RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's."
            ) from None
        except (OSError, RuntimeError, KeyError, aiohttp.ClientError) as error:
            raise BranchwiseError(
                f"Ray's Jobs API at {self.address} failed: {str(error).strip()[-300:]} Give the "
                "address of the head's dashboard, which is on port 8265."
            ) from None

    def all(self) -> list[Any]:
        """Returns Branchwise's jobs, the latest first."""
        with self._reported():
            jobs = [job for job in self._client.list_jobs() if NAME_KEY in (job.metadata or {})]
        return sorted(jobs, key=lambda job: -job.start_time)

    def find(self, name: str) -> str:
        """Returns the id of the job, or of the latest with that name."""
        jobs = self.all()
        for job in jobs:
            if name in (job.submission_id, job.metadata[NAME_KEY]):
                return str(job.submission_id)
        known = dict.fromkeys(job.metadata[NAME_KEY] for job in jobs)
        raise InputError(
            f"{self.address} has no job {name!r}. {suggest(name, known) if known else ''}".strip()
        )

    def check_is_free(self, name: str) -> None:
        if any(job.metadata[NAME_KEY] == name and not job.status.is_terminal() for job in self.all()):
            raise InputError(f"The job {name} is still going. Follow it with `jobs logs`, or `jobs stop` it.")

    def submit(self, name: str, arguments: Sequence[str], folder: Path, variables: Mapping[str, str]) -> str:
        """Submits a command, with `folder` as its working folder, and returns the job's id."""
        ours = {session.JOB_VARIABLE: name, "RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_STOP)}
        variables = {**session.QUIET, **ours, **variables}
        with tempfile.TemporaryDirectory() as copies, self._reported():
            # Copies, since Ray would obey a .gitignore, and must not meet a link.
            modules = [_copy_package(package, Path(copies)) for package in PACKAGES]
            environment: dict[str, Any] = {"py_modules": modules, "env_vars": variables}
            if any(folder.iterdir()):
                environment["working_dir"] = str(folder)
            return str(
                self._client.submit_job(
                    entrypoint=shlex.join(["exec", "python", "-m", "branchwise_cli", *arguments]),
                    submission_id=f"{name}-{uuid.uuid4().hex[:6]}",
                    runtime_env=environment,
                    metadata={NAME_KEY: name, COMMAND_KEY: arguments[0]},
                )
            )

    def logs(self, job_id: str) -> str:
        with self._reported():
            return str(self._client.get_job_logs(job_id))

    def follow(self, job_id: str, show: Callable[[str], None]) -> None:
        """Passes the job's log to `show` until the job has ended."""

        async def tail() -> None:
            async for text in self._client.tail_job_logs(job_id):
                show(text)

        with self._reported():
            asyncio.run(tail())
            self._wait(job_id)

    def _wait(self, job_id: str) -> None:
        while not self._client.get_job_status(job_id).is_terminal():
            time.sleep(1)

    def stop(self, job_id: str) -> None:
        with self._reported():
            self._client.stop_job(job_id)
            self._wait(job_id)

    def describe(self, job_id: str) -> JobState:
        with self._reported():
            job = self._client.get_job_info(job_id)
        logs = self.logs(job_id)
        link = _RUN_LINK.search(logs)
        results = re.findall(rf"^{session.RESULT_MARK}(\{{.*)$", logs, re.MULTILINE)
        summary = JobSummary(
            name=job.metadata[NAME_KEY],
            job=job_id,
            command=job.metadata[COMMAND_KEY],
            status=job.status.value.lower(),
            started=datetime.fromtimestamp(job.start_time / 1000, UTC).isoformat(timespec="seconds"),
            run_id=link[2] if link else None,
            run_url=link[1] if link else None,
            exit_status=job.driver_exit_code,
        )
        return JobState(summary, job.message, json.loads(results[-1]) if results else None)


def _copy_package(name: str, folder: Path) -> str:
    spec = find_spec(name)
    assert spec and spec.origin
    ignored = shutil.ignore_patterns("__pycache__")
    return os.fspath(shutil.copytree(Path(spec.origin).parent, folder / name, ignore=ignored))
