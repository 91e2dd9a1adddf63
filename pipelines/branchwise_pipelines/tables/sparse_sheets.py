"""Closing the gaps in an .xlsx. Its reader fills a sheet's whole rectangle, however few cells that has."""

import io
import re
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate, pairwise
from string import ascii_uppercase

from branchwise.errors import InputError

# A sheet may span this many cells, or this many for each that the workbook holds.
FREE_AREA = 2_000_000
AREA_A_CELL = 20
MAX_GAP = 4

_POSITION = re.compile(rb"""(<(?:\w+:)?(?:c|row)\s(?:[^<>]*?\s)?r=["'])([A-Z]{0,3})(\d{1,7})""")
_MERGE = re.compile(rb"""(<(?:\w+:)?mergeCell\s+ref=["'])([A-Z]{1,3})(\d{1,7}):([A-Z]{1,3})(\d{1,7})""")


@cache
def _column_number(letters: bytes) -> int:
    return 26 * _column_number(letters[:-1]) + letters[-1] - ord("A") + 1 if letters else 0


def _column_letters(number: int) -> str:
    return _column_letters((number - 1) // 26) + ascii_uppercase[(number - 1) % 26] if number else ""


class _Axis:
    """The rows, or the columns, that are in use, moved together."""

    def __init__(self, used: Iterable[int]) -> None:
        self._before = sorted({0, *used})
        steps = (min(number - previous, MAX_GAP) for previous, number in pairwise(self._before))
        self._after = [0, *accumulate(steps)]

    def moved(self, number: int) -> int:
        return self._after[bisect_right(self._before, number) - 1]

    def original(self, number: int) -> int:
        nearest = bisect_right(self._after, number) - 1
        return self._before[nearest] + number - self._after[nearest]


def _sheets(content: bytes) -> dict[str, bytes]:
    """Returns each sheet's XML, or none for a file that is no .xlsx, which its reader opens or refuses."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = [name for name in archive.namelist() if re.search(r"worksheets/[^/]*\.xml$", name)]
            return {name: archive.read(name) for name in names}
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError):
        return {}


def without_gaps(content: bytes, name: str) -> tuple[bytes, Callable[[int], int]]:
    """Returns the workbook, and a function that gives the number that each of its rows had before."""
    sheets = _sheets(content)
    used_rows: set[int] = set()
    used_columns: set[int] = set()
    corners = []
    count = 0
    for xml in sheets.values():
        numbers = {b"0"}
        letters = {b""}
        for match in _POSITION.finditer(xml):
            letters.add(match[2])
            numbers.add(match[3])
            count += 1
        sheet_rows = set(map(int, numbers))
        sheet_columns = set(map(_column_number, letters))
        corners.append((max(sheet_rows), max(sheet_columns)))
        used_rows |= sheet_rows
        used_columns |= sheet_columns
    max_area = max(FREE_AREA, AREA_A_CELL * count)
    if sum(height * width for height, width in corners) <= max_area:
        return content, lambda number: number

    rows = _Axis(used_rows)
    columns = _Axis(used_columns)
    if sum(rows.moved(height) * columns.moved(width) for height, width in corners) > 5 * max_area:
        raise InputError(f"{name} has few cells, scattered over too many rows and columns. Save it as CSV.")

    def reference(letters: bytes, number: bytes) -> bytes:
        return f"{_column_letters(columns.moved(_column_number(letters)))}{rows.moved(int(number))}".encode()

    def merged_range(match: re.Match[bytes]) -> bytes:
        return match[1] + reference(match[2], match[3]) + b":" + reference(match[4], match[5])

    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w") as new:
        for part in old.namelist():
            if part in sheets:
                xml = _POSITION.sub(lambda match: match[1] + reference(match[2], match[3]), sheets[part])
                new.writestr(part, _MERGE.sub(merged_range, xml))
            else:
                new.writestr(part, old.read(part))
    return out.getvalue(), rows.original
