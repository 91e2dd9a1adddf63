"""Any table that `csv` or a spreadsheet writes reads back, whatever its cells hold.

Cells are compared as the docs promise: without the spaces at their ends, and with one kind of line ending.
"""

import csv
import io
import re

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from branchwise.rows.row import Wanted
from branchwise.rows.source import Layout
from branchwise_pipelines.tables.files import list_files
from branchwise_pipelines.tables.inputs import Input
from shown import workbook

PIECES = [*"\",;|\t\n \\'=#", '""', "\r\n", "\r", "\n\n", "a", "b c", "é", "01", "1.5", "NA"]
AWKWARD = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
# A mark at the start of a row is that of a joined file.
ANY = AWKWARD | st.text(st.characters(codec="utf-8", exclude_characters="\ufeff"), max_size=20)
IN_XML = AWKWARD | st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cn", "Cs"]), max_size=20)
SEEDED = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}


def tables(cells):
    return st.integers(1, 4).flatmap(
        lambda width: st.lists(st.lists(cells, min_size=width, max_size=width), min_size=1, max_size=6)
    )


def check(path, header, rows, wanted):
    expected = [[re.sub("\r\n?", "\n", cell).strip() for cell in row] for row in rows]
    (file,) = list_files(".", str(path))
    # A few cells at random can look like a row of units, which test_headers.py is about.
    read = list(Input(file, Layout(header_rows=1), wanted).rows())
    assert [row.values for row in read] == [
        dict(zip(header, row, strict=True)) for row in expected if any(row)
    ]


def make_header(rows):
    return ["text", "team", "rush", "lost"][: len(rows[0])]


@pytest.mark.parametrize("are_columns_named", [True, False], ids=["for a recipe", "for init"])
@settings(max_examples=500, **SEEDED)
@given(
    rows=tables(ANY),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_csv_module_writes(tmp_path, are_columns_named, rows, separator, quoting, encoding):
    header = make_header(rows)
    # Unless it is named, the header of a single column cannot be told from a title.
    assume(are_columns_named or len(header) > 1)
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows([header, *rows])
    (tmp_path / "t.csv").write_bytes(text.getvalue().encode(encoding))
    check(tmp_path / "t.csv", header, rows, Wanted(header) if are_columns_named else Wanted(others=True))


@settings(max_examples=100, **SEEDED)
@given(rows=tables(IN_XML.filter(lambda text: not text.startswith("="))))
def test_what_a_spreadsheet_writes(tmp_path, rows):
    (tmp_path / "t.xlsx").write_bytes(workbook(Data=[header := make_header(rows), *rows]))
    check(tmp_path / "t.xlsx", header, rows, Wanted(header))
