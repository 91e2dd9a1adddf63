"""A header's further rows are not data, and a first row of data is never a header."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from branchwise_pipelines.tables.subheaders import count_subheaders
from shown import make_records, start_records, table, workbook

TEXTS = [f"Parcel {n} took far too long to come" for n in range(12)]
AREAS = ["Delivery", "Price", "Website"] * 4
ANSWERS = [
    [text, area, ["No", "Yes"][n % 2]] for n, (text, area) in enumerate(zip(TEXTS, AREAS, strict=True))
]
ASKED = ["What could we do better?", "Which area is it about?", "Would you come again?"]


def dated(rows):
    return [[900 + n, f"2025-03-{n + 10} 10:00:00", *row] for n, row in enumerate(rows)]


def weighed(rows):
    return [[*row, n + 0.5] for n, row in enumerate(rows)]


CODES = ["ResponseNo", "StartDate", "Q1", "Q2", "Q3"]
WORDED = [CODES, ["Response No", "Start Date", *ASKED]]
PLAIN = ["remark", "area", "again"]
HEADERS = {
    "wordings": (WORDED, dated),
    "wordings and ids": ([*WORDED, [json.dumps({"ImportId": code}) for code in CODES]], dated),
    "wordings alone": ([CODES[2:], ASKED], list),
    "labels for codes": ([["lfdn", "dat", "v_1", "v_2", "v_3"], ["Number", "Submitted", *ASKED]], dated),
    "kinds of answer": (
        [["Respondent ID", "Start Date", *ASKED], ["", "", "Open-Ended Response", "Response", "Response"]],
        dated,
    ),
    "wordings that ask nothing": (
        [["id", *CODES[2:]], ["Respondent", "Tell us what went wrong", "Pick an area", "Would come again"]],
        lambda rows: [[f"R_{n}x", *row] for n, row in enumerate(rows)],
    ),
    "units": ([[*PLAIN, "weight"], ["", "", "", "kg"]], weighed),
    "units and dashes": ([[*PLAIN, "weight"], ["-", "-", "-", "[kg]"]], weighed),
    "units with a digit": ([[*PLAIN, "size"], ["", "", "", "m2"]], weighed),
    "types": ([[*PLAIN, "weight"], ["string", "category", "boolean", "float"]], weighed),
    "types alone": ([PLAIN, ["string", "string", "bool"]], list),
    "descriptions": (
        [
            ["id", "day", *PLAIN],
            ["Row number", "When it came", "What the customer wrote", "Chosen area", "Y/N"],
        ],
        dated,
    ),
    "a translation": ([["id", "day", *PLAIN], ["编号", "日期", "备注", "范围", "再来"]], dated),
}


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("kind", HEADERS)
def test_further_header_rows_are_no_records_and_no_options(tmp_path, kind, suffix):
    header, complete = HEADERS[kind]
    rows = [*header, *complete(ANSWERS)]
    records = start_records(tmp_path, {f"t.{suffix}": table(rows) if suffix == "csv" else workbook(S=rows)})
    assert [record.state for record in records] == TEXTS
    area, again = records[0].questions.values()
    assert (list(area.criteria), again.type) == (AREAS[:3], "noul")
    if ASKED[1] in header[0] + header[1]:
        assert [area.instructions, again.instructions] == ASKED[1:]


def test_a_column_filled_down_through_the_header_does_not_hide_it(tmp_path):
    header, complete = HEADERS["wordings and ids"]
    rows = [[*header[0], "batch"], *([*row, "March"] for row in [*header[1:], *complete(ANSWERS)])]
    assert [record.state for record in start_records(tmp_path, {"t.csv": table(rows)})] == TEXTS


def test_two_columns_show_a_wording_only_under_codes():
    body = [row[:2] for row in ANSWERS]
    assert count_subheaders(["Q1", "Q2"], [ASKED[:2], *body]) == 1
    assert count_subheaders(["text", "area"], [["Where is my box?", "Is this Delivery?"], *body]) == 0


def test_a_survey_tools_own_columns_are_no_questions(tmp_path):
    header = [[*WORDED[0], "Progress", "Finished"], [*WORDED[1], "Progress", "Finished"]]
    rows = [[*row, 50 if n % 4 else 100, n % 4 == 0] for n, row in enumerate(dated(ANSWERS))]
    assert list(start_records(tmp_path, {"t.csv": table([*header, *rows])})[0].questions) == ["q2", "q3"]


def test_columns_that_only_the_second_row_names_belong_to_the_table(tmp_path):
    header = [
        ["Respondent ID", "Start Date", *ASKED[:2], "How may we reach you?", ""],
        ["", "", "Open-Ended Response", "Response", "Mail", "Phone"],
    ]
    rows = [[*row[:4], "Mail" * (n % 2), "Phone" * (n % 3 > 0)] for n, row in enumerate(dated(ANSWERS))]
    records = start_records(tmp_path, {"t.csv": table([*header, *rows])})
    assert [(r.state, *(q.label for q in r.questions.values())) for r in records] == [
        *zip(TEXTS, AREAS, strict=True)
    ]


def test_a_recipe_of_ones_own_skips_them_in_joined_exports_unless_it_says_otherwise(tmp_path, caplog):
    rows = dated(ANSWERS)
    files = {"joined surveys.csv": table([*WORDED, *rows[:6], *WORDED, *rows[6:]])}
    source = {"state": "Q1", "questions": {"area": {"type": "choice", "label": "Q2"}}}
    assert [record.state for record in make_records(tmp_path, files, source)] == TEXTS
    assert "the header has 2 rows" in caplog.text
    assert make_records(tmp_path, files, source | {"header_rows": 1})[0].state == ASKED[0]
    assert make_records(tmp_path, files, source | {"header_rows": 3})[0].state == TEXTS[1]


ODD_AMOUNTS = st.sampled_from(["", "n/a", "unknown", "-", "pending", "12 kg", "about forty", "<5", "7"])
ODD_TEXTS = st.sampled_from(
    [
        "The box came open and wet",
        "Where is my parcel?",
        "Thanks!",
        "This remark is long overdue",
        "包裹还没有送到我家",
    ]
)


@settings(
    max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    number=st.sampled_from(["", "899", "A-1"]),
    day=st.sampled_from(["", "unknown", "2025-03-01"]),
    text=ODD_TEXTS,
    area=st.sampled_from(["", "Price", "Something else"]),
    again=st.sampled_from(["", "No"]),
    weight=ODD_AMOUNTS,
    rows=st.integers(1, 12),
)
def test_an_odd_first_row_is_data(number, day, text, area, again, weight, rows):
    first = [number, day, text, area, again, weight]
    body = [list(map(str, row)) for row in weighed(dated(ANSWERS))[:rows]]
    assert count_subheaders(["id", "day", *PLAIN, "weight"], [first, *body]) == 0
