"""A look at some files: how they are laid out, and what each column holds."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from branchwise.contract.requests import MAX_OPTIONS
from branchwise.contract.schema import validated
from branchwise.errors import InputError
from branchwise.rows.columns import Values, cell, find, parse_split_name
from branchwise.rows.row import Row, Wanted
from branchwise.rows.source import Layout
from branchwise.rows.values import is_missing
from branchwise_pipelines.tables.excel import sheet_heights
from branchwise_pipelines.tables.files import DataFile, list_files
from branchwise_pipelines.tables.inputs import Input, detect_format
from branchwise_pipelines.tables.parquet import class_names
from branchwise_pipelines.tables.starter import names
from branchwise_pipelines.tables.starter.column import Column
from branchwise_pipelines.tables.starter.nesting import leaves
from branchwise_pipelines.tables.subheaders import MAX_SUBHEADERS
from branchwise_pipelines.tables.tool_formats import FASTTEXT_LABEL

SAMPLED_ROWS = 50_000
MAX_COUNTED_ROWS = 2_000_000
_MAX_COLUMNS = 500
_LAYOUT_ROWS = 2000
_YAML = (".yml", ".yaml")

Notes = dict[str, str]
"""Why each layout key that was guessed is there."""


def first_rows(file: DataFile, layout: dict[str, Any], max_rows: int) -> Iterator[Row]:
    with closing(Input(file, validated(Layout, layout), Wanted(others=True)).rows()) as rows:
        yield from islice(rows, max_rows)


def find_files(location: str, layout: dict[str, Any]) -> list[DataFile]:
    """Returns the data files at a location, or else its YAML, which may be Rasa's, or ARFF, to say so."""
    try:
        return list_files(".", location, any_suffix="format" in layout)
    except InputError:
        files = list_files(".", location, any_suffix=True)
        if others := [file for file in files if file.path.endswith((*_YAML, ".arff"))]:
            return others
        raise


def guess_layout(file: DataFile, layout: dict[str, Any]) -> Notes:
    """Adds the keys that the file seems to need to `layout`, and returns the reason for each."""
    notes = {} if "format" in layout else _guess_format(file, layout)
    kind = detect_format(file, validated(Layout, layout))
    if kind == "excel" and "sheet" not in layout:
        heights = sheet_heights(file)
        if len(heights) > 1:
            layout["sheet"] = max(heights, key=heights.__getitem__)
            notes["sheet"] = f"the longest of {list(heights)}"

    def sample() -> list[dict[str, Any]]:
        return [row.values for row in first_rows(file, layout, _LAYOUT_ROWS) if not row.fault]

    rows = sample()
    if kind == "json" and len(rows) == 1 and "rows_at" not in layout:
        notes |= _guess_where_rows_are(rows[0], layout)
        rows = sample()
    if rows and kind != "text" and not {"columns", "header_line", "header_rows"} & set(layout):
        if kind in ("csv", "excel"):
            notes |= _guess_header(rows, file, layout)
        elif _is_an_array_of_names(rows[0]):
            layout["header_line"] = 1
            notes["header_line"] = "the first array names the columns"
    return notes


def _guess_format(file: DataFile, layout: dict[str, Any]) -> Notes:
    if file.path.lower().endswith(_YAML):
        layout["format"] = "rasa"
        return {"format": "it is Rasa's training data"}
    if file.format in ("csv", None) and not {"columns", "separator"} & set(layout):
        with file.text(validated(Layout, layout).encoding) as text:
            if FASTTEXT_LABEL.search(text.read(4096).lstrip().partition("\n")[0]):
                layout["format"] = "fasttext"
                return {"format": "its lines have fastText's __label__"}
    return {}


def _read_subheaders(file: DataFile, layout: dict[str, Any]) -> list[Row]:
    """Returns the header's rows after its first."""
    if detect_format(file, validated(Layout, layout)) not in ("csv", "excel") or "columns" in layout:
        return []
    data_starts = [row.line for row in first_rows(file, layout, 1)]
    below_the_names = first_rows(file, layout | {"header_rows": 1}, MAX_SUBHEADERS)
    return [row for row in below_the_names if data_starts and row.line < data_starts[0]]


def _find_lists(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from _find_lists(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value:
            yield prefix + name, value


def _guess_where_rows_are(document: dict[str, Any], layout: dict[str, Any]) -> Notes:
    lists = {name: rows for name, rows in _find_lists(document) if isinstance(rows[0], dict | list)}
    if not lists:
        return {}
    by_split: dict[str | None, list[str]] = {}
    for name in lists:
        by_split.setdefault(parse_split_name(name), []).append(name)
    others = by_split.pop(None, [])
    if "train" in by_split and len(lists) - len(others) > 1:
        layout["rows_at"] = by_split
        note = "the lists' names say their splits"
    else:
        longest = max(lists, key=lambda name: len(lists[name]))
        layout["rows_at"] = longest
        others = [name for name in lists if name != longest]
        note = "the file's longest list"
        if isinstance(lists[longest][0], list) and isinstance(document.get("columns"), list):
            layout.setdefault("columns", list(map(str, document["columns"])))  # as pandas writes them
    if others:
        note += f". Not used: {others[:10]}"
    return {"rows_at": note}


def _is_an_array_of_names(row: dict[str, Any]) -> bool:
    are_names = all(key.isdigit() and isinstance(cell, str) and len(cell) < 40 for key, cell in row.items())
    return are_names and any(cell.lower() in names.TEXT | names.LABEL for cell in row.values())


def _guess_header(rows: list[dict[str, Any]], file: DataFile, layout: dict[str, Any]) -> Notes:
    header = [name for name in rows[0] if name not in file.partitions]
    # A real header's cell is seldom also the value in many of its rows.
    recurs = max(sum(row[name] == name for row in rows) for name in header)
    is_sentence = any(len(name.split()) > 8 and not name.endswith("?") for name in header)
    if (is_sentence or recurs >= max(2, len(rows) / MAX_OPTIONS)) and not _read_subheaders(file, layout):
        layout["columns"] = [f"column{number}" for number in range(1, len(header) + 1)]
        return {"columns": "the first row looks like data, not like a header"}
    shown = ", ".join(map(repr, header[:4]))
    return {"header": f"{shown} and so on" if len(header) > 4 else shown}


@dataclass
class TableSample:
    """The layout of some files, and their columns as seen in the first rows."""

    layout: dict[str, Any]
    notes: Notes
    rows: int = 0
    all_rows: int = 0
    """With those past the sample, as far as they were counted."""
    faults: list[Row] = field(default_factory=list)
    by_name: dict[str, Column] = field(default_factory=dict)
    records: list[dict[str, Any]] = field(default_factory=list)
    """The first rows that are labelled records already."""

    @property
    def columns(self) -> list[Column]:
        return list(self.by_name.values())

    def named(self, name: str) -> Column:
        """Returns the column that a user means by a name."""
        known_name, rest = find(name, tuple(self.by_name))
        if rest:
            raise InputError(f"no row has a value at {name!r}. Check the part after {known_name!r}.")
        if not self.by_name[known_name].filled:
            raise InputError(f"column {name!r} is empty. If it holds formulas, open and save the workbook.")
        return self.by_name[known_name]

    def add(self, values: Values, file: int, chosen: Sequence[str]) -> None:
        cells = {path: (value, is_in_a_list) for path, value, is_in_a_list in leaves(values)}
        for path in chosen:
            try:
                name, rest = find(path, tuple(values))
                spelled = f"{name}.{rest}" if rest else name
                is_in_a_list = any(step.isdigit() or "=" in step for step in rest.split("."))
                cells.setdefault(spelled, (cell(values, spelled), is_in_a_list))
            except InputError:
                continue
            if spelled not in self.by_name:
                self.by_name[spelled] = Column(spelled, cells[spelled][1])
        for path, (value, is_in_a_list) in cells.items():
            if path not in self.by_name and len(self.by_name) < _MAX_COLUMNS:
                self.by_name[path] = Column(path, is_in_a_list)
            if path in self.by_name and (value == [] or not is_missing(value)):
                self.by_name[path].add(value, file, self.rows)


def sample_table(
    files: Sequence[DataFile], layout: dict[str, Any], chosen: Sequence[str] = ()
) -> TableSample:
    """Samples the files' first rows. `chosen` are columns or paths that the user has named."""
    try:
        return _sample_table(files, dict(layout), chosen)
    except InputError as error:
        # Where tabs part the fields, quotes are often plain text. They are if every row is then whole.
        if "quotes" in layout or "`quotes: false`" not in str(error) or ".tsv" not in files[0].path.lower():
            raise
        sample = _sample_table(files, layout | {"quotes": "false"}, chosen)
        if sample.faults:
            raise
        sample.notes["quotes"] = "its quotes do not pair up, so they are plain text"
        return sample


def _sample_table(files: Sequence[DataFile], layout: dict[str, Any], chosen: Sequence[str]) -> TableSample:
    sample = TableSample(layout, guess_layout(files[0], layout))
    for number, file in enumerate(files[:SAMPLED_ROWS]):
        # As many from each file, since a folder is often divided by label.
        rows = first_rows(file, layout, max(1, MAX_COUNTED_ROWS // len(files)))
        for row in islice(rows, max(1, SAMPLED_ROWS // len(files))):
            sample.rows += 1
            if row.fault:
                sample.faults.append(row)
            elif "state" in row.values and isinstance(row.values.get("questions"), dict):
                if len(sample.records) < _LAYOUT_ROWS:
                    sample.records.append(row.values)
            else:
                sample.add(row.values, number, chosen)
        sample.all_rows += sum(1 for _ in rows)
    sample.all_rows += sample.rows
    if subheaders := _read_subheaders(files[0], layout):
        sample.notes["subheaders"] = str(subheaders[-1].line)
        for name, wording in subheaders[0].values.items():
            if name in sample.by_name:
                sample.by_name[name].wording = " ".join(str(wording).split())
    if (layout.get("format") or files[0].format) in ("parquet", "arrow"):
        for name, classes in class_names(files[0], validated(Layout, layout)).items():
            if name in sample.by_name:
                sample.by_name[name].class_names = classes
    return sample
