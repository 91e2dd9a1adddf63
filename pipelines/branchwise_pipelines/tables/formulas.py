"""Keeping text from opening as a formula in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

_OPENS_A_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def inert(value: Any) -> Any:
    """Returns a cell with an apostrophe before what looks like a formula, so a spreadsheet shows text."""
    is_formula = isinstance(value, str) and _OPENS_A_FORMULA.match(value) and not re.fullmatch(r"-\d+", value)
    return f"'{value}" if is_formula else value


def inert_csv(columns: Mapping[str, Sequence[Any]]) -> bytes:
    """Returns the columns as a CSV file that holds no formula, marked as UTF-8 for spreadsheets."""
    text = io.StringIO()
    lines = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(text).writerows(map(inert, cells) for cells in lines)
    return text.getvalue().encode("utf-8-sig")


def as_it_was(value: Any) -> Any:
    """Undoes `inert`."""
    is_marked = isinstance(value, str) and value.startswith("'") and _OPENS_A_FORMULA.match(value, 1)
    return value[1:] if is_marked else value
