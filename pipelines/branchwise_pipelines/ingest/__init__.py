"""Files to labelled records in four splits, on Ray Data."""

from typing import Any, Self

from pydantic import Field

from branchwise.contract.results import Result
from branchwise.formats.dataset import DatasetManifest, Split
from branchwise.storage.location import Location


class IngestResult(Result):
    """What `ingest` reports: where the data set is, and what became of the rows."""

    dataset: str
    """Where the data set is."""
    fingerprint: str
    """A hash of the files, the recipe's data keys and the tokenizer. The data set is reused while it
    holds."""
    counts: dict[Split, int]
    """The number of records in each split."""
    filtered: int
    """The number of rows that the recipe left out."""
    rejected: int
    """The number of bad rows, which `rejects.jsonl` lists."""
    merged: int
    """The number of raters' rows that were merged into another row's record."""
    overlapping: int
    """The number of rows dropped because another split has their state or group."""
    shortened: int
    """The number of states that were truncated to fit."""
    sources: list[dict[str, Any]]
    """The same counts for each source."""
    tokens: dict[str, int]
    """The records' lengths in tokens."""
    labels: dict[str, Any]
    """How often each label occurs, by task, question and split."""
    taught: dict[str, int] = Field(default={})
    """How many questions each teacher answered, if any did."""
    unlabelled: int = 0
    """The number of states of rows with no label that are kept for training. Their rows count as filtered."""

    @classmethod
    def build(cls, location: Location, manifest: DatasetManifest) -> Self:
        fates = ("filtered", "rejected", "merged", "overlapping", "shortened")
        totals = {fate: manifest.total(fate) for fate in fates}
        stored = manifest.model_dump(exclude={"format_version", "reviewed"})
        return cls.model_validate({"dataset": str(location), **stored, **totals})
