"""A scoring job's folder: one file a chunk, each whole or absent, so a rerun does only what is missing."""

import json
import logging
import os
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from branchwise.contract.content import load_json, validated
from branchwise.errors import InputError, located, require_format
from branchwise_pipelines.score.plan import Plan

FORMAT_VERSION = 1
# Readers of Parquet folders skip names that start with an underscore or a dot.
PROGRESS = "_progress"
JOB = f"{PROGRESS}/job"
SUCCESS = "_SUCCESS"

logger = logging.getLogger(__name__)


class Job(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    fingerprints: dict[str, str]
    rows_per_file: int


def _write_whole(path: Path, content: bytes, scratch_folder: Path) -> None:
    scratch = scratch_folder / f".{uuid.uuid4().hex}"
    with scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


@dataclass(frozen=True)
class ScoreFolder:
    path: Path
    suffix: str
    rows_per_file: int

    @classmethod
    def claim(cls, path: Path, plan: Plan, rows_per_file: int) -> Self:
        """A folder that an earlier run began keeps that run's `rows_per_file`."""
        job = Job(model=plan.model.uri, fingerprints=plan.fingerprints(), rows_per_file=rows_per_file)
        if (path / JOB).is_file():
            with located(str(path / JOB)):
                document = load_json((path / JOB).read_bytes())
                require_format(document.get("format_version"), FORMAT_VERSION, "the scoring job")
                earlier = validated(Job, document)
            for name, digest in job.fingerprints.items():
                if earlier.fingerprints.get(name) != digest:
                    raise InputError(
                        f"{path} holds scores from a job with another {name}. Repeat that job, on "
                        f"{earlier.model}, or choose a new folder."
                    )
            return cls(path, plan.sheet.format, earlier.rows_per_file)
        if path.exists() and (path.is_file() or {child.name for child in path.iterdir()} - {PROGRESS}):
            raise InputError(f"{path} holds something other than scores. Choose a new or empty folder.")
        (path / PROGRESS).mkdir(parents=True, exist_ok=True)
        _write_whole(path / JOB, job.model_dump_json(indent=2).encode(), path / PROGRESS)
        return cls(path, plan.sheet.format, rows_per_file)

    def _files(self, index: int, number: int) -> tuple[Path, Path]:
        name = f"part-{index:05}-{number:07}"
        return self.path / f"{name}.{self.suffix}", self.path / PROGRESS / name

    def has(self, index: int, number: int) -> bool:
        return all(file.exists() for file in self._files(index, number))

    def put(self, index: int, number: int, content: bytes, counts: dict[str, int]) -> None:
        scores, receipt = self._files(index, number)
        _write_whole(receipt, json.dumps(counts).encode(), receipt.parent)
        _write_whole(scores, content, receipt.parent)

    def _receipts(self) -> list[Path]:
        return list((self.path / PROGRESS).glob("part-*"))

    def is_finished(self) -> bool:
        parts = (self.path / f"{receipt.name}.{self.suffix}" for receipt in self._receipts())
        finished = (self.path / SUCCESS).exists() and all(part.exists() for part in parts)
        return finished and len(self._receipts()) == len(list(self.path.glob("part-*"))) > 0

    def finish(self, plan: Plan, scored_now: int) -> dict[str, Any]:
        """The result of this run and the earlier ones."""
        totals: Counter[str] = Counter()
        for receipt in self._receipts():
            totals.update(json.loads(receipt.read_bytes()))
        if totals["failed"] == totals["rows"]:
            raise InputError(
                f"None of the {totals['rows']:,} rows could be scored. See `error` in {self.path}."
            )
        if totals["failed"]:
            logger.warning(
                "Warning: %d rows have no answers. Their `error` column says why.", totals["failed"]
            )
        (self.path / SUCCESS).touch()
        counts = {name: totals[name] for name in ("rows", "failed", "shortened")}
        return {
            "model": plan.model.uri,
            "out": str(self.path),
            **counts,
            "resumed": totals["rows"] - scored_now,
            "ids": list(plan.sheet.ids),
        }
