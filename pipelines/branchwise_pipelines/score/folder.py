"""A scoring job's folder: one file a chunk, each whole or absent, so a rerun does only what is missing."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from branchwise.errors import InputError
from branchwise.formats.versioned import StoredFormat
from branchwise.storage.location import COPYING_THREADS, Location
from branchwise_pipelines.score import ROWS_PER_FILE, ROWS_PER_FILE_WITH_WORDS, ScoreResult
from branchwise_pipelines.score.plan import ScoringPlan

SCORES_FORMAT = StoredFormat("the scoring job")
# Readers of Parquet folders skip names that start with an underscore or a dot.
PROGRESS = "_progress"
JOB = f"{PROGRESS}/job"
SUCCESS = "_SUCCESS"

logger = logging.getLogger(__name__)


class StoredJob(BaseModel):
    """What a folder's scores were made from, which a rerun must match."""

    format_version: int = SCORES_FORMAT.version
    model: str
    fingerprints: dict[str, str]
    rows_per_file: int
    has_top_probability: bool = False
    """A job that began without those columns goes on without, so that all its files are alike."""


@dataclass(frozen=True)
class ScoreFolder:
    """The folder that a job writes its scores to, with a receipt for each chunk that is done."""

    root: Location
    suffix: str
    rows_per_file: int
    has_top_probability: bool = True

    @classmethod
    def claim(cls, out: Path | Location, plan: ScoringPlan, rows_per_file: int | None = None) -> Self:
        """Takes a folder for a job. One that an earlier run began keeps that run's `rows_per_file`."""
        rows_per_file = rows_per_file or (
            ROWS_PER_FILE_WITH_WORDS if plan.model.manifest.words else ROWS_PER_FILE
        )
        job = StoredJob(
            model=plan.model.uri,
            fingerprints=plan.fingerprints(),
            rows_per_file=rows_per_file,
            has_top_probability=True,
        )
        root = Location.at(out)
        if (root / JOB).is_file():
            earlier = SCORES_FORMAT.read(StoredJob, root / JOB)
            for name, digest in job.fingerprints.items():
                if earlier.fingerprints.get(name) != digest:
                    what = name.replace("--format", "--keep-text, --format")  # stored jobs hold the name
                    raise InputError(
                        f"{root} holds scores from a job with another {what}. Repeat that job, on "
                        f"{earlier.model}, or choose a new folder."
                    )
            return cls(root, plan.sheet.format, earlier.rows_per_file, earlier.has_top_probability)
        if root.is_file() or root.names() - {PROGRESS}:
            raise InputError(f"{root} holds something other than scores. Choose a new or empty folder.")
        (root / JOB).write_bytes(job.model_dump_json(indent=2).encode())
        return cls(root, plan.sheet.format, rows_per_file)

    def put(self, index: int, number: int, content: bytes, counts: dict[str, int]) -> None:
        name = _part(index, number)
        (self.root / PROGRESS / name).write_bytes(json.dumps(counts).encode())
        (self.root / f"{name}.{self.suffix}").write_bytes(content)

    def _receipts(self) -> set[str]:
        return {name for name in (self.root / PROGRESS).names() if name.startswith("part-")}

    def _parts(self) -> set[str]:
        return {
            name.removesuffix(f".{self.suffix}") for name in self.root.names() if name.startswith("part-")
        }

    def begin(self) -> Callable[[int, int], bool]:
        """Clears stale files, and returns a test of whether an earlier run did an input's chunk."""
        for name in self.root.names():
            if name == SUCCESS or re.fullmatch(r"\.[0-9a-f]{32}", name):  # the second was left half written
                (self.root / name).remove()
        done = self._receipts() & self._parts()
        return lambda index, number: _part(index, number) in done

    def is_finished(self) -> bool:
        if not (self.root / SUCCESS).is_file():
            return False
        receipts = self._receipts()
        return receipts == self._parts() and bool(receipts)

    def finish(self, plan: ScoringPlan, scored_now: int) -> ScoreResult:
        """Marks the folder as finished, and returns the result of this run and the earlier ones."""
        totals: Counter[str] = Counter()
        with ThreadPoolExecutor(COPYING_THREADS) as threads:
            files = [self.root / PROGRESS / name for name in self._receipts()]
            for receipt in threads.map(Location.read_bytes, files):
                totals.update(json.loads(receipt))
        if totals["failed"] == totals["rows"]:
            raise InputError(
                f"None of the {totals['rows']:,} rows could be scored. See `error` in {self.root}."
            )
        if totals["failed"]:
            logger.warning(
                "Warning: %d rows have no answers. Their `error` column says why.", totals["failed"]
            )
        (self.root / SUCCESS).write_bytes(b"")
        return ScoreResult(
            model=plan.model.uri,
            out=str(self.root),
            rows=totals["rows"],
            failed=totals["failed"],
            shortened=totals["shortened"],
            resumed=totals["rows"] - scored_now,
            ids=list(plan.sheet.ids),
        )


def _part(index: int, number: int) -> str:
    return f"part-{index:05}-{number:07}"
