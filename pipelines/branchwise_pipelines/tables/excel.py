"""Excel and OpenDocument sheets. Cells are read as the text that a CSV of them would hold."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from branchwise.errors import InputError, suggest
from branchwise.rows.columns import fold, get_text
from branchwise.rows.row import Row, Wanted, plain
from branchwise.rows.source import Layout
from branchwise_pipelines.tables.files import DataFile
from branchwise_pipelines.tables.header import SEARCH_LINES, Header, count_named, first_full_row, reach
from branchwise_pipelines.tables.sparse_sheets import without_gaps


@contextmanager
def _workbook(file: DataFile) -> Iterator[tuple[CalamineWorkbook, Callable[[int], int]]]:
    """Yields the workbook, and a function that gives the number that a spreadsheet shows for a row."""
    try:
        with file.stream() as stream:
            content, shown_as = without_gaps(stream.read(), file.name)
        yield CalamineWorkbook.from_filelike(io.BytesIO(content)), shown_as
    except CalamineError as error:
        raise InputError(
            f"{file.name} is not a workbook that can be opened ({error}). Save it again as .xlsx, with no "
            "password, or set the source's `format`."
        ) from None


def _filled_sheets(workbook: CalamineWorkbook) -> dict[str, Any]:
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    sheets = {name: workbook.get_sheet_by_name(name) for name in names}
    return {name: sheet for name, sheet in sheets.items() if sheet.height}


def sheet_heights(file: DataFile) -> dict[str, int]:
    with _workbook(file) as (workbook, _):
        return {name: sheet.height for name, sheet in _filled_sheets(workbook).items()}


def _cells(sheet: Any) -> Iterator[list[str]]:
    """Yields each row's cells, from the sheet's first row and the first column that holds something."""
    merges: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        first_column = sheet.start[1] if sheet.start else 0
        merges[top].append((left - first_column, bottom))
    if not sheet.height:
        return
    merged: dict[int, tuple[Any, int]] = {}
    for number, row in enumerate(sheet.iter_rows()):
        # Cells that are merged down a column hold their value for each of those rows.
        for left, bottom in merges.get(number, ()):
            if 0 <= left < len(row):
                merged[left] = row[left], bottom
        for left, (value, bottom) in merged.items():
            if number <= bottom:
                row[left] = value
        if row.count("") == len(row):
            yield row
            continue
        # A sheet stores every number as a float.
        values = (int(cell) if isinstance(cell, float) and cell.is_integer() else plain(cell) for cell in row)
        yield [get_text(value).replace("\r\n", "\n") for value in values]


def _choose_sheet(name: str, workbook: CalamineWorkbook, layout: Layout, wanted: Wanted) -> Any:
    if layout.sheet is not None:
        for title in workbook.sheet_names:
            if fold(title) == fold(layout.sheet):
                return workbook.get_sheet_by_name(title)
        raise InputError(
            f"{name} has no sheet {layout.sheet!r}. {suggest(layout.sheet, workbook.sheet_names)}"
        )
    sheets = _filled_sheets(workbook)
    named = {
        title: max(count_named(cells, wanted.landmarks) for cells in islice(_cells(sheet), SEARCH_LINES))
        for title, sheet in sheets.items()
    }
    best = [title for title, count in named.items() if count == max(named.values())]
    if len(best) > 1:
        raise InputError(f"{name}: the table may be on any of the sheets {best}. Set the source's `sheet`.")
    return sheets[best[0]] if best else workbook.get_sheet_by_index(0)


def excel_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    with _workbook(file) as (workbook, shown_as):
        sheet = _choose_sheet(file.name, workbook, layout, wanted)
    head = list(islice(_cells(sheet), SEARCH_LINES + (layout.header_line or 0)))
    if not any(map(any, head)):
        return
    if layout.columns:
        width = max(map(reach, _cells(sheet)))
        if not width <= len(layout.columns) <= sheet.width:
            raise InputError(f"{file.name} has {width} columns, and `columns` names {len(layout.columns)}.")
        skipped = 0
    elif layout.header_line:
        skipped = sum(shown_as(number) <= layout.header_line for number in range(1, len(head) + 1))
    elif wanted.columns or any(count_named(cells, wanted.likely) for cells in head):
        skipped = 1 + max(
            (number for number, cells in enumerate(head) if any(cells)),
            key=lambda number: count_named(head[number], wanted.landmarks),
        )
    else:
        skipped = 1 + first_full_row(head)
    header = Header(layout.columns or head[skipped - 1], wanted, f"{file.name}, row {shown_as(skipped or 1)}")
    below_header = islice(enumerate(_cells(sheet), start=1), skipped, None)
    for number, cells in header.filter_data(below_header, layout):
        yield Row(shown_as(number), header.named(cells))
