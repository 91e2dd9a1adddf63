"""What every reader takes and yields."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.rows.columns import find, fold, prefixes


class Row(NamedTuple):
    """One row of a file: its values by column, or the reason that it could not be read."""

    line: int
    """Where it starts in a text file or a sheet. In Parquet and a JSON array, its number from 1."""
    values: dict[str, Any]
    fault: str | None = None
    """Why it could not be read. The rows after it still can."""
    may_hide_rows: bool = False
    """A quoted field in it runs over what would be rows if the quotes were plain text."""


@dataclass(frozen=True)
class Wanted:
    """The columns that a reader is asked for."""

    columns: Sequence[str] = ()
    """A table must have these, and they tell its header from a title."""
    others: bool = False
    """Whether the remaining columns are read too."""
    likely: Sequence[str] = ()
    """Columns that it may lack, but that help to find the table."""

    @property
    def landmarks(self) -> list[str]:
        return [*self.columns, *self.likely]

    def select(self, names: Sequence[str]) -> list[str]:
        needed = {find(column, tuple(names))[0] for column in self.columns}
        return [name for name in names if self.others or name in needed]


def plain(value: Any, exact: type = str) -> Any:
    """Returns a value as JSON can hold it: a Decimal as an `exact`, and a data frame's NaN as None."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item, exact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, exact) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, Decimal):
        return exact(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise InputError("bytes that are not UTF-8 text") from None
    if isinstance(value, InputError):
        raise value
    return value.isoformat() if isinstance(value, date | time) else str(value)


def typed_row(line: int, values: dict[str, Any], wanted: Wanted, exact: type = str) -> Row:
    """Returns a row of plain values. An unreadable one spoils it if it is needed, and is else left out."""
    row = {}
    for name, value in values.items():
        try:
            row[str(name)] = plain(value, exact)
        except InputError as error:
            if fold(name) in {fold(prefix) for column in wanted.columns for prefix in prefixes(column)}:
                return Row(line, {}, f"column {name!r} holds {error}.")
    return Row(line, row)
