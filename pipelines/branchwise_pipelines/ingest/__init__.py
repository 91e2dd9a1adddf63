"""Files to labelled records in four splits, on Ray Data."""

from typing import Any, Self

from branchwise.formats.dataset import DatasetManifest, Split
from branchwise.lifecycle.results import Result
from branchwise.storage.location import Location


class IngestResult(Result):
    """What `ingest` reports: where the data set is, and what became of the rows."""

    dataset: str
    fingerprint: str
    counts: dict[Split, int]
    filtered: int
    rejected: int
    merged: int
    overlapping: int
    shortened: int
    sources: list[dict[str, Any]]
    tokens: dict[str, int]
    labels: dict[str, Any]

    @classmethod
    def of(cls, location: Location, manifest: DatasetManifest) -> Self:
        fates = ("filtered", "rejected", "merged", "overlapping", "shortened")
        totals = {fate: manifest.total(fate) for fate in fates}
        return cls.model_validate({"dataset": str(location), **manifest.model_dump(), **totals})
