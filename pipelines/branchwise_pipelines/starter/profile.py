"""A look at some files: how they are laid out, and what each column holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from branchwise.contract.content import validated
from branchwise.errors import InputError
from branchwise_pipelines.columns import Values, cell, find
from branchwise_pipelines.mapping.values import is_missing
from branchwise_pipelines.reading.columnar import class_names
from branchwise_pipelines.reading.files import DataFile
from branchwise_pipelines.reading.row import Row
from branchwise_pipelines.source import Layout
from branchwise_pipelines.starter.column import Column
from branchwise_pipelines.starter.layout import Notes, first_rows, guess_layout
from branchwise_pipelines.starter.nesting import leaves

SAMPLED_ROWS = 50_000
_MOST_COLUMNS = 500


@dataclass
class Profile:
    layout: dict[str, Any]
    notes: Notes
    rows: int = 0
    faults: list[Row] = field(default_factory=list)
    by_name: dict[str, Column] = field(default_factory=dict)
    are_records: bool = False

    @property
    def columns(self) -> list[Column]:
        return list(self.by_name.values())

    def named(self, name: str) -> Column:
        """The column that a user means."""
        own, rest = find(name, tuple(self.by_name))
        if rest:
            raise InputError(f"no row has a value at {name!r}. Check the part after {own!r}.")
        if not self.by_name[own].filled:
            raise InputError(f"column {name!r} is empty. If it holds formulas, open and save the workbook.")
        return self.by_name[own]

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
            if path not in self.by_name and len(self.by_name) < _MOST_COLUMNS:
                self.by_name[path] = Column(path, is_in_a_list)
            if path in self.by_name and (value == [] or not is_missing(value)):
                self.by_name[path].add(value, file, self.rows)


def profile(files: Sequence[DataFile], layout: dict[str, Any], chosen: Sequence[str] = ()) -> Profile:
    """`chosen` are columns or paths that the user has named."""
    layout = dict(layout)
    sample = Profile(layout, guess_layout(files[0], layout))
    for number, file in enumerate(files[:SAMPLED_ROWS]):
        # As many from each file, since a folder is often divided by label.
        for row in first_rows(file, layout, max(1, SAMPLED_ROWS // len(files))):
            sample.rows += 1
            if row.fault:
                sample.faults.append(row)
            elif "state" in row.values and isinstance(row.values.get("questions"), dict):
                sample.are_records = True
            else:
                sample.add(row.values, number, chosen)
    if (layout.get("format") or files[0].format) in ("parquet", "arrow"):
        for name, classes in class_names(files[0], validated(Layout, layout)).items():
            if name in sample.by_name:
                sample.by_name[name].class_names = classes
    return sample
