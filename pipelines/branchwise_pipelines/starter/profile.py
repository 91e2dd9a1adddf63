"""A look at a file: how it is laid out, and what each column holds."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from branchwise.contract.content import validated
from branchwise.contract.requests import MAX_OPTIONS
from branchwise.errors import InputError
from branchwise_pipelines.columns import is_blank, structured, text_of
from branchwise_pipelines.mapping.values import label_key
from branchwise_pipelines.reading.excel import sheet_heights
from branchwise_pipelines.reading.files import DataFile
from branchwise_pipelines.reading.inputs import Input
from branchwise_pipelines.reading.row import Row, Wanted
from branchwise_pipelines.source import Layout

SAMPLED_ROWS = 50_000
_MOST_COLUMNS = 500
_DEEPEST_PATH = 4
_LAYOUT_ROWS = 2000
_LONGEST_LABEL = 120


@dataclass
class Column:
    name: str
    filled: int = 0
    characters: int = 0
    longest: int = 0
    worded: int = 0
    """Values of several words, or in a script that has no spaces."""
    lists: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    """By `label_key`. It stops growing once there are too many for a question."""
    spellings: dict[str, str] = field(default_factory=dict)

    def add(self, value: Any) -> None:
        text = text_of(value)
        self.filled += 1
        self.characters += len(text)
        self.longest = max(self.longest, len(text))
        self.worded += bool(
            re.search(r"[^\W\d]\S*\s[\W\d]*[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{2}", text[:200])
        )
        self.lists += _is_turns(value)
        if len(self.labels) <= MAX_OPTIONS:
            self.labels[key := label_key(text[: 10 * _LONGEST_LABEL])] += 1
            self.spellings.setdefault(key, text)

    @property
    def repeats(self) -> bool:
        """Few values, most of which occur again: what a label does."""
        is_short = self.longest <= _LONGEST_LABEL
        return is_short and len(self.labels) <= MAX_OPTIONS and len(self.labels) <= max(2, 0.5 * self.filled)


@dataclass
class Profile:
    layout: dict[str, Any]
    notes: dict[str, str]
    """Why each layout key that was guessed is there."""
    rows: int
    faults: list[Row]
    columns: list[Column]
    are_records: bool


def _is_turns(value: Any) -> bool:
    try:
        listed = structured(value, "")
    except InputError:
        return False
    return isinstance(listed, list) and all(isinstance(turn, dict | str) for turn in listed)


def _rows(files: Sequence[DataFile], layout: dict[str, Any], most: int) -> Iterator[Row]:
    """As many from each file, since a folder is often divided by label."""
    for file in files[:most]:
        rows = Input(file, validated(Layout, layout), Wanted(others=True)).rows()
        yield from islice(rows, max(1, most // len(files)))


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and prefix.count(".") < _DEEPEST_PATH:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _guess_layout(file: DataFile, layout: dict[str, Any]) -> dict[str, str]:
    """Adds to `layout`, and returns the reasons."""
    notes, kind = {}, layout.get("format") or file.format
    if kind == "excel" and "sheet" not in layout and len(heights := sheet_heights(file)) > 1:
        layout["sheet"], notes["sheet"] = (
            max(heights, key=heights.__getitem__),
            f"the longest of {list(heights)}",
        )
    rows = [row.values for row in _rows([file], layout, _LAYOUT_ROWS) if not row.fault]
    if kind == "json" and len(rows) == 1 and "rows_at" not in layout:
        lists = {name: value for name, value in _flattened(rows[0]) if isinstance(value, list)}
        if lists:
            layout["rows_at"], notes["rows_at"] = (
                max(lists, key=lambda name: len(lists[name])),
                "the file's longest list",
            )
    if kind in ("csv", "excel") and rows and not {"columns", "header_line"} & set(layout):
        names = [name for name in rows[0] if name not in file.partitions]
        # A real header's cell is seldom also the value in many of its rows.
        recurs = {name: sum(row[name] == name for row in rows) for name in names}
        is_sentence = any(len(name.split()) > 8 and not name.endswith("?") for name in names)
        if is_sentence or max(recurs.values()) >= max(2, len(rows) / MAX_OPTIONS):
            layout["columns"] = [f"column{number}" for number in range(1, len(names) + 1)]
            notes["columns"] = "the first row looks like data, not like a header"
        else:
            notes["header"] = ", ".join(map(repr, names[:4])) + " and so on" * (len(names) > 4)
    return notes


def profile(files: Sequence[DataFile], layout: dict[str, Any]) -> Profile:
    layout = dict(layout)
    found = Profile(layout, _guess_layout(files[0], layout), 0, [], [], False)
    columns: dict[str, Column] = {}
    for row in _rows(files, layout, SAMPLED_ROWS):
        found.rows += 1
        if row.fault:
            found.faults.append(row)
        elif "state" in row.values and isinstance(row.values.get("questions"), dict):
            found.are_records = True
        else:
            for name, value in _flattened(row.values):
                if name not in columns and len(columns) < _MOST_COLUMNS:
                    columns[name] = Column(name)
                if name in columns and not is_blank(value):
                    columns[name].add(value)
    found.columns = list(columns.values())
    return found
