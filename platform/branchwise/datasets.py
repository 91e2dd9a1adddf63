"""Reading labelled records: JSON Lines files, and the Parquet data sets that ingest writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from pydantic import BaseModel

from branchwise.contract.content import load_json, load_stored, validated
from branchwise.contract.records import Record
from branchwise.errors import InputError, located, open_text
from branchwise.storage import Place

if TYPE_CHECKING:
    import pyarrow

Split = Literal["train", "validation", "calibration", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
FORMAT_VERSION = 1
MANIFEST = "dataset.json"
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
    format_version: int = FORMAT_VERSION
    fingerprint: str
    counts: dict[Split, int]
    sources: list[SourceSummary] = []
    tokens: dict[str, int] = {}
    labels: dict[str, dict[str, dict[Split, dict[str, int]]]] = {}
    """How often each answer is the right one, by task, question and split."""

    def total(self, fate: str) -> int:
        return sum(getattr(source, fate) for source in self.sources)


def local_data(data: str | Path) -> Path:
    """A file or folder of records on this machine. A split comes with the rest of its data set."""
    place = Place.at(data)
    if place.is_path:
        return Path(data)
    if place.name in SPLITS and (place.parent / MANIFEST).is_file():
        return place.parent.local() / place.name
    return place.local()


def read_manifest(dataset: Path | Place) -> DatasetManifest:
    with located(str(dataset / MANIFEST)):
        return load_stored(DatasetManifest, (dataset / MANIFEST).read_bytes(), FORMAT_VERSION, "the data set")


def _json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each document with its line number. Arrow's reader would reorder options and retype values."""
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if (line := line.removeprefix("\ufeff")).strip():  # each of several joined files has a mark
                try:
                    yield number, load_json(line)
                except InputError as error:
                    raise InputError(
                        f"{path}, line {number}: {error}. Put one JSON object on each line."
                    ) from None


def read_split(folder: Path) -> "pyarrow.Table":
    """A split's rows in their files' order, however the writing tasks were scheduled."""
    import pyarrow.parquet

    return pyarrow.parquet.read_table(folder).sort_by([("file_index", "ascending"), ("line", "ascending")])


def read_records(data: Path, split: Split) -> Iterator[tuple[str, Record]]:
    """Each record of a file or folder with where it came from. Of a whole data set, `split` is read."""
    if not data.exists():
        raise InputError(f"{data} does not exist. Give a JSON Lines file of labelled records, or a folder.")
    if (data / MANIFEST).is_file() and (
        any((data / name).is_dir() for name in SPLITS) or not _json_files(data)
    ):
        data = data / split
    if data.name in SPLITS and (data.parent / MANIFEST).is_file():
        read_manifest(data.parent)
        for row in read_split(data).to_pylist() if any(data.glob("*.parquet")) else []:
            yield f"{row['file']}, line {row['line']}", Record.model_validate_json(row["record"])
        return
    for path in _json_files(data):
        for number, document in _json_lines(path):
            place = f"{path}, line {number}"
            with located(place):
                record = validated(Record, document)
            yield place, record


def _json_files(data: Path) -> list[Path]:
    if data.is_dir():
        return sorted(path for path in data.iterdir() if path.suffix.lower() in (".jsonl", ".ndjson"))
    return [data]
