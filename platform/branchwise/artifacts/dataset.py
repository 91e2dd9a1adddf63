"""Reading labelled records: JSON Lines files, and the Parquet data sets that ingest writes."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from branchwise.artifacts.erasures import Erasures
from branchwise.contract.json import load_json
from branchwise.contract.records import Record
from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import (
    DATASET_FORMAT,
    DATASET_MANIFEST,
    RECORD_FORMAT,
    SPLITS,
    UNLABELLED,
    DatasetManifest,
    Split,
    load_record,
    load_record_fields,
)
from branchwise.storage.location import Location
from branchwise.storage.text import open_text

if TYPE_CHECKING:
    import pyarrow

JSON_LINES = (".jsonl", ".ndjson")
_ORDER = ["file_index", "line"]
_ROWS_A_SCAN = 20_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """An ingested data set: a manifest, and a folder of Parquet files for each split."""

    location: Location

    @classmethod
    def at(cls, given: str | Path | Location) -> Self:
        return cls(Location.at(given))

    @classmethod
    def find(cls, given: str | Path | Location) -> tuple[Self, Split | None] | None:
        """Returns the data set that a DATA argument names, and the split if named. None for other data."""
        location = Location.at(given)
        for split in SPLITS:
            if location.name == split and cls(location.parent).exists():
                return cls(location.parent), split
        if location.is_file() or not cls(location).exists():
            return None
        # A folder of a user's own records may have a dataset.json of theirs.
        names = location.names()
        has_records = any(name.lower().endswith(JSON_LINES) for name in names)
        if has_records and names.isdisjoint(SPLITS):
            return None
        return cls(location), None

    def __str__(self) -> str:
        return str(self.location)

    def exists(self) -> bool:
        return (self.location / DATASET_MANIFEST).is_file()

    def manifest(self) -> DatasetManifest:
        return DATASET_FORMAT.read(DatasetManifest, self.location / DATASET_MANIFEST)

    def download(self) -> Self:
        """Returns a copy on this machine, which reading rows needs. One on disk is its own copy."""
        return self.at(self.location.download())

    def table(self, split: Split, columns: list[str] | None = None) -> "pyarrow.Table":
        """Returns a split's rows in their files' order, however the writing tasks were scheduled."""
        import pyarrow.parquet

        table = pyarrow.parquet.read_table(self._folder(split), columns=columns and [*_ORDER, *columns])
        return table.sort_by([(column, "ascending") for column in _ORDER])

    def take(self, split: Split, rows: Sequence[int]) -> list[str]:
        """Returns the records' texts at those rows of the split's table, and holds no others in memory."""
        import numpy as np
        import pyarrow.parquet

        if not len(rows):
            return []
        files = sorted(self._folder(split).glob("*.parquet"))
        parts = [pyarrow.parquet.read_table(file, columns=_ORDER) for file in files]
        order = pyarrow.concat_tables(parts)
        wanted = np.lexsort([order[column].to_numpy() for column in reversed(_ORDER)])[np.asarray(rows)]
        texts = np.empty(len(rows), object)
        start = 0
        for file, part in zip(files, parts, strict=True):
            if (are_here := (start <= wanted) & (wanted < start + len(part))).any():
                records = pyarrow.parquet.read_table(file, columns=["record"])["record"]
                texts[are_here] = records.take(wanted[are_here] - start).to_pylist()
            start += len(part)
        return list(texts)

    def records(self, split: Split) -> Iterator[tuple[str, Record]]:
        """Yields each record of a split, with the file and line that it came from."""
        self.manifest()  # refuses a newer format
        if any(self._folder(split).glob("*.parquet")):
            for row in self.table(split).to_pylist():
                yield f"{row['file']}, line {row['line']}", load_record(row["record"])

    def sample(self, split: Split, max_records: int) -> Iterator[Record]:
        """Yields up to that many of a split's records, in an order that is random and always the same."""
        import numpy as np

        rows = np.random.default_rng(0).permutation(self.manifest().counts[split])[:max_records].tolist()
        for start in range(0, len(rows), _ROWS_A_SCAN):
            yield from map(load_record, self.take(split, rows[start : start + _ROWS_A_SCAN]))

    def find_coinciding_states(self) -> set[int]:
        """Returns the hashes of held-out states that are in training too, as rows of a table may be.

        Ingest drops copies, so these are of other cases, on which it is fair to judge.
        """
        counts = self.manifest().counts
        trained, *held_out = (
            set(self.table(split, ["state_hash"])["state_hash"].to_pylist()) if counts[split] else set()
            for split in SPLITS
        )
        return trained & set().union(*held_out)

    def unlabelled_states(self) -> list[Any]:
        """Returns states of training rows that have no label, in an order that is random and always the same.

        None is held out, and none comes from a decision log, so no erasure concerns them.
        """
        has_any = self.manifest().unlabelled
        return list(json.loads((self.location / UNLABELLED).read_bytes())) if has_any else []

    def find_erased(self, split: Split, erasures: Erasures) -> list[int]:
        """Returns the rows of the split's table that were made from erased requests."""
        if not (erasures and self.manifest().counts[split]):
            return []
        table = self.download().table(split)
        rows = enumerate(zip(table["record"], table["file"], strict=True))
        return [
            row for row, (text, file) in rows if erasures.covers(load_record_fields(str(text)), str(file))
        ]

    def _folder(self, split: Split) -> Path:
        assert self.location.is_path, "a data set in a store is downloaded first"
        return Path(str(self.location / split))


def download_records(data: str | Path) -> Path:
    """Returns a file or folder of records on this machine. A split comes with the rest of its data set."""
    location = Location.at(data)
    if location.is_path:
        return Path(data)
    dataset, split = Dataset.find(location) or (None, None)
    if dataset and split:
        return dataset.location.download() / split
    return location.download()


def _read_lines(path: Path) -> Iterator[tuple[str, Record]]:
    """Reads a JSON Lines file. Arrow's reader would reorder options and retype values."""
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            line = line.removeprefix("\ufeff")  # each of several joined files has a mark
            if line.strip():
                place = f"{path}, line {number}"
                with error_prefix(place):
                    try:
                        document = load_json(line)
                    except InputError as error:
                        raise InputError(f"{error}. Put one JSON object on each line.") from None
                    record = RECORD_FORMAT.parse(Record, document)
                yield place, record


def read_records(data: Path, split: Split) -> Iterator[tuple[str, Record]]:
    """Yields each record of a file or folder, with its source. Of a whole data set, `split` is read.

    Those of erased requests are left out.
    """
    erasures = Erasures.load([Location.at(data if data.is_dir() else data.parent)])
    erased = 0
    for place, record in _read_all(data, split):
        fields = {"x_request_id": record.x_request_id, "time": record.time, "task": record.task}
        if erasures.covers(fields, place.rpartition(", line ")[0]):
            erased += 1
        else:
            yield place, record
    if erased:
        logger.warning("Warning: records of erased requests are left out of %s: %s.", data, f"{erased:,}")


def _read_all(data: Path, split: Split) -> Iterator[tuple[str, Record]]:
    if not data.exists():
        raise InputError(f"{data} does not exist. Give a JSON Lines file of labelled records, or a folder.")
    if ingested := Dataset.find(data):
        dataset, named_split = ingested
        yield from dataset.records(named_split or split)
    elif data.is_dir():
        for path in sorted(data.iterdir()):
            if path.suffix.lower() in JSON_LINES:
                yield from _read_lines(path)
    else:
        yield from _read_lines(data)
