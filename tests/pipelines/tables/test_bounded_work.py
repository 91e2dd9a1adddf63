"""Small inputs that could ask for any amount of work are answered or refused."""

import io
import json
import re

import openpyxl
import pytest

from branchwise import InputError
from branchwise.contract.patterns import check_pattern
from branchwise.contract.redaction import Redactor
from branchwise.formats.yaml import parse_yaml
from branchwise_pipelines.tables import csv
from branchwise_pipelines.tables.sparse_sheets import without_gaps
from branchwise_serve.ingress import body
from pages import ROOT
from shown import make_records, workbook

SOURCE = {"state": "text", "questions": {"q": {"type": "noul", "instructions": "Is it?", "label": "y"}}}
SLOW = r"^(\w|\w\w)+$"


def with_cells(**cells):
    book = openpyxl.load_workbook(io.BytesIO(workbook(Data=[["text", "y"], ["a", "yes"], ["b", "no"]])))
    for reference, value in cells.items():
        book["Data"][reference] = value
    return book


def saved(book):
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("corner", ["H1048576", "Z1048576", "XFD1048576"])
def test_a_stray_cell_does_not_make_a_sheet_large(tmp_path, corner):
    content = saved(with_cells(**{corner: " "}))
    assert openpyxl.load_workbook(io.BytesIO(without_gaps(content, "")[0]))["Data"].dimensions == "A1:F7"
    assert [record.state for record in make_records(tmp_path, {"t.xlsx": content}, SOURCE)] == ["a", "b"]


def test_rows_far_apart_keep_their_numbers_and_their_merged_cells(tmp_path):
    book = with_cells(A900000="c", B900000="yes", A900001="d", A1000000="e", B1000000="maybe", Z1=" ")
    book["Data"].merge_cells("B900000:B900001")
    with pytest.raises(InputError, match=r"(?s)1 of the 5 rows.*line 1000000: column 'y' holds 'maybe'"):
        make_records(tmp_path, {"t.xlsx": saved(book)}, SOURCE)


def test_cells_on_a_long_diagonal_are_refused(tmp_path):
    book = with_cells()
    for n in range(4, 4000):
        book["Data"].cell(n, n, "x")
    with pytest.raises(InputError, match="scattered"):
        make_records(tmp_path, {"t.xlsx": saved(book)}, SOURCE)


@pytest.mark.parametrize("use", ["where", "redact"])
def test_a_pattern_that_runs_away_costs_its_row_and_then_stops_the_ingest(tmp_path, use):
    source = SOURCE | ({"where": {"text": {"matches": SLOW}}} if use == "where" else {})
    settings = {"tolerated_rejects": 1} | ({"redact": {"X": SLOW}} if use == "redact" else {})
    slow_row = f"{'a' * 60}!,yes\n"
    assert len(make_records(tmp_path, {"t.csv": f"text,y\n{slow_row}b,no\n"}, source, **settings)) == 1
    with pytest.raises(InputError, match=r"On line 5, as on 3 rows before it, the pattern .* took over"):
        make_records(tmp_path, {"t.csv": "text,y\n" + slow_row * 1000}, source, **settings)


def test_patterns_are_checked_by_the_engine_that_runs_them():
    assert Redactor({"CAPITAL": check_pattern(r"\p{Lu}")}).text("aÉ") == "a[CAPITAL]"
    for pattern in ("/users/{id}", "((a{1000}){1000}){1000}", "a{999999999}", "(" * 5000):
        with pytest.raises(ValueError, match=r"not a regular expression|counted repeats"):
            check_pattern(pattern)


@pytest.mark.parametrize("page", ["data.md", "feedback.md"])
@pytest.mark.parametrize("run", ["0123456789abcdef", "a.", "a@", "@"])
def test_the_docs_patterns_get_through_a_long_run_within_their_limit(page, run):
    (pattern,) = re.findall(r"EMAIL(?:: '|=)(\S+)'", (ROOT / "docs" / page).read_text())
    assert Redactor({"EMAIL": pattern}).text(f"{run * 50_000} to ada@example.com").endswith(" to [EMAIL]")


LAUGHS = "l0: &l0 [ha]\n" + "".join(f"l{n}: &l{n} [{f'*l{n - 1}, ' * 9}]\n" for n in range(1, 10))
DEEP_BY_ALIASES = "l0: &l0 [ha]\n" + "".join(f"l{n}: &l{n} [*l{n - 1}]\n" for n in range(1, 100))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "aliases repeat over"),
        ("[" * 1000 + "]" * 1000, "nested more than 64"),
        (DEEP_BY_ALIASES, "nested more than 64"),
        ("a: &a [*a]", "inside its own anchor"),
        ("a: !!int x", "is not YAML"),
    ],
    ids=range(5),
)
def test_yaml_past_its_limits_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(text, "a recipe")


def test_ordinary_aliases_and_merges_still_work():
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: *a}", "")["b"] == {"x": "1", "y": {"x": "1"}}


def test_an_oversized_cell_is_called_that_on_its_own_line(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "MAX_BODY_BYTES", 2_000_000)
    with pytest.raises(InputError, match="line 4: a cell has over 2,000,000 characters"):
        make_records(tmp_path, {"t.csv": f"text,y\na,no\nb,no\n{'c' * 2_100_000},no\n"}, SOURCE)


def test_commas_in_a_string_are_not_json_values():
    request = {
        "model": "m",
        "state": '\\",' * 600_000,
        "questions": {"q": {"type": "noul", "instructions": "?"}},
    }
    assert body.parse(json.dumps(request).encode())[0].state == request["state"]
    with pytest.raises(body.Refusal):
        body.parse(json.dumps(request | {"state": [1] * 600_000}).encode())
