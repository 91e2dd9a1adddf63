"""An input, and its rows."""

from collections import ChainMap
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, Protocol

from branchwise.contract.json import MAX_DEPTH
from branchwise.errors import InputError
from branchwise.formats.dataset import Split
from branchwise.rows.columns import fold
from branchwise.rows.row import Row, Wanted
from branchwise.rows.source import Format, Layout
from branchwise_pipelines.tables.csv import delimited_rows
from branchwise_pipelines.tables.excel import excel_rows
from branchwise_pipelines.tables.files import ARFF_ADVICE, FORMATS, DataFile, warn_once
from branchwise_pipelines.tables.json import json_lines_rows, json_rows
from branchwise_pipelines.tables.parquet import columnar_rows
from branchwise_pipelines.tables.tool_formats import fasttext_rows, rasa_rows, text_rows

_PEEKED_ROWS = 100
_READERS = {
    "csv": delimited_rows,
    "excel": excel_rows,
    "json": json_rows,
    "jsonl": json_lines_rows,
    "parquet": columnar_rows,
    "arrow": columnar_rows,
    "fasttext": fasttext_rows,
    "rasa": rasa_rows,
    "text": text_rows,
}


class RowSource(Protocol):
    """What yields its own rows: a hub's split, or a decision log."""

    @property
    def name(self) -> str: ...

    def version(self) -> str: ...

    def rows(self, wanted: Wanted) -> Iterator[Row]: ...


Origin = DataFile | RowSource


@dataclass(frozen=True)
class Input:
    """A file, a hub's split or a log, with how to read it and the source and split that it belongs to."""

    origin: Origin
    layout: Layout
    wanted: Wanted
    source: int = 0
    split: Split = "train"

    @property
    def name(self) -> str:
        return self.origin.name

    def first_values(self) -> dict[str, Any]:
        """Returns each column's first value."""
        with closing(self.rows()) as rows:
            return dict(ChainMap(*(row.values for row in islice(rows, _PEEKED_ROWS))))

    def rows(self) -> Generator[Row, None, None]:
        if not isinstance(self.origin, DataFile):
            yield from self.origin.rows(self.wanted)
            return
        kind = detect_format(self.origin, self.layout)
        partitions = self.origin.partitions
        if ".arff" in PurePosixPath(self.name.lower()).suffixes and not self.origin.format:
            raise InputError(f"{self.name} {ARFF_ADVICE}")
        if not kind:
            raise InputError(
                f"Cannot tell the format of {self.name}. End its name in one of {', '.join(FORMATS)}, or set "
                "the source's `format`."
            )
        in_file = [column for column in self.wanted.columns if fold(column) not in map(fold, partitions)]
        # A column that a folder's name gives may be in the file too, and then the file's counts.
        others = self.wanted.others or len(in_file) < len(self.wanted.columns)
        wanted = replace(self.wanted, columns=in_file, others=others)
        try:
            for row in _READERS[kind](self.origin, self.layout, wanted):
                yield row._replace(values=_add_partitions(partitions, row.values)) if partitions else row
        except RecursionError:
            raise InputError(f"{self.name}: JSON is nested more than {MAX_DEPTH} levels deep.") from None


def detect_format(file: DataFile, layout: Layout) -> Format | None:
    describes_a_table = layout.columns or layout.separator or layout.header_line or layout.header_rows
    return layout.format or ("csv" if file.is_document and describes_a_table else file.format)


def keep_labelled_files(files: list[DataFile]) -> list[DataFile]:
    """Returns the text files that a folder labels. Others lie beside those folders, as notes do."""
    labelled = [file for file in files if file.classes] or files
    if strays := [file.name for file in files if not file.classes and len(labelled) < len(files)]:
        warn_once(f"Left out, since no folder labels them: {', '.join(strays[:3])} ({len(strays):,} in all).")
    return labelled


def _add_partitions(partitions: dict[str, str | None], values: dict[str, Any]) -> dict[str, Any]:
    in_file = set(map(fold, values))
    return {name: value for name, value in partitions.items() if fold(name) not in in_file} | values
