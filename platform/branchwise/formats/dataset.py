"""An ingested data set's files and manifest."""

from typing import TYPE_CHECKING, Literal, get_args

from pydantic import BaseModel

from branchwise.formats.versioned import StoredFormat

if TYPE_CHECKING:
    pass

Split = Literal["train", "validation", "calibration", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
DATASET_FORMAT = StoredFormat("the data set")
RECORD_FORMAT = StoredFormat("the record", default_version=1)
DATASET_MANIFEST = "dataset.json"
REJECTS = "rejects.jsonl"
OVERLAPS = "overlaps.jsonl"


class SourceSummary(BaseModel):
    task: str
    rows: int
    """Each was kept, filtered, rejected, merged into another rater's, or dropped as overlapping."""
    kept: int = 0
    filtered: int = 0
    rejected: int = 0
    merged: int = 0
    overlapping: int = 0
    shortened: int = 0
    options: dict[str, list[str]] = {}
    """By question, those that were taken from the labels."""


class DatasetManifest(BaseModel):
    format_version: int = DATASET_FORMAT.version
    fingerprint: str
    counts: dict[Split, int]
    sources: list[SourceSummary] = []
    tokens: dict[str, int] = {}
    labels: dict[str, dict[str, dict[Split, dict[str, int]]]] = {}
    """How often each answer is the right one, by task, question and split."""

    def total(self, fate: str) -> int:
        return sum(getattr(source, fate) for source in self.sources)
