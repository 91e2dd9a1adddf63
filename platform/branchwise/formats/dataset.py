"""An ingested data set's files and manifest."""

import json
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from branchwise.contract.records import Record
from branchwise.formats.versioned import StoredFormat

Split = Literal["train", "validation", "calibration", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
DATASET_FORMAT = StoredFormat("the data set")
RECORD_FORMAT = StoredFormat("the record", default_version=1)
DATASET_MANIFEST = "dataset.json"
REJECTS = "rejects.jsonl"
OVERLAPS = "overlaps.jsonl"
UNLABELLED = "unlabelled.json"


class SourceSummary(BaseModel):
    """What became of one source's rows during ingest."""

    task: str
    rows: int
    """All the rows. Each was kept, filtered, rejected, merged with another rater's, or overlapping."""
    kept: int = 0
    filtered: int = 0
    rejected: int = 0
    merged: int = 0
    overlapping: int = 0
    shortened: int = 0
    options: dict[str, list[str]] = {}
    """The options that were taken from the labels, by question."""


class DatasetManifest(BaseModel):
    """An ingested data set's fingerprint and counts."""

    format_version: int = DATASET_FORMAT.version
    fingerprint: str
    counts: dict[Split, int]
    sources: list[SourceSummary] = []
    tokens: dict[str, int] = {}
    labels: dict[str, dict[str, dict[Split, dict[str, int]]]] = {}
    """How often each answer is the right one, by task, question and split."""
    taught: dict[str, int] = Field(default={}, exclude_if=lambda taught: not taught)
    """How many questions each teacher answered."""
    reviewed: list[int] = Field(default=[], exclude_if=lambda states: not states)
    """The hashes of the states that a review sheet answered."""
    unlabelled: int = Field(default=0, exclude_if=lambda count: not count)
    """How many states of rows with no label it holds, beside the records, as one JSON array."""

    def total(self, fate: str) -> int:
        return sum(getattr(source, fate) for source in self.sources)


def load_record(text: str) -> Record:
    """Reads one stored record, of any released version."""
    return RECORD_FORMAT.loads(Record, text)


def load_record_fields(text: str) -> dict[str, Any]:
    """Reads one stored record as plain JSON, without validating it."""
    return RECORD_FORMAT.upgraded(json.loads(text))
