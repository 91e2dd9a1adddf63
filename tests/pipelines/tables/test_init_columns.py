"""`init` reads the columns that tell something beside a text, and every format gives the same features."""

import io
import json
import random
from datetime import date, timedelta
from pathlib import Path

import pandas
import pytest

from branchwise.model.columns import find_columns, split_state
from branchwise.rows.reader import RowReader
from branchwise.rows.row import Wanted, typed_row
from branchwise.scoring.frame import _list_cells
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.tables.starter.recipe import starter_recipe
from shown import parquet, start_records, table, workbook

SHARED = Path(__file__).parents[4] / "shared"
FACTS = ["amount", "plan", "opened", "is_member"]


def draw_rows(decide, count=300):
    rng = random.Random(0)
    rows = []
    for number in range(count):
        is_angry, thing = rng.random() < 0.5, rng.choice(["lamp", "sofa", "kettle"])
        row = {
            "text": f"{'I am furious about' if is_angry else 'Thanks for'} the {thing} of order {number}.",
            "amount": rng.randrange(1, 200) if number % 10 else None,
            "plan": rng.choice(["Basic", "Gold"]),
            "opened": date(2024, 1, 1) + timedelta(rng.randrange(100)),
            "is_member": rng.random() < 0.5,
        }
        rows.append(row | {"escalate": decide(row, is_angry, rng), "tone": "angry" if is_angry else "calm"})
    return rows


def read_state(folder, rows, **choices):
    records = start_records(folder, {"t.json": json.dumps(rows, default=str)}, labels=["escalate"], **choices)
    return records[0].state


DECIDERS = {
    "amount": lambda row, is_angry, rng: (row["amount"] or 0) > 120,
    "text and category": lambda row, is_angry, rng: is_angry and row["plan"] == "Gold",
    "weekend": lambda row, is_angry, rng: row["opened"].weekday() > 4,
    "a pair": lambda row, is_angry, rng: row["is_member"] != (row["plan"] == "Gold"),
}


@pytest.mark.parametrize("name", DECIDERS)
def test_columns_join_the_text_without_ids_people_leaks_and_other_answers(tmp_path, name):
    rng = random.Random(1)
    rows = draw_rows(DECIDERS[name])
    for number, row in enumerate(rows):
        row |= {
            "ticket_id": number * 7,
            "row": number,
            "assignee": rng.choice(["Ada", "Bo"]),
            "customer name": rng.choice(["Ada Example", "Bo Example"]),
            "status": rng.choice(["open", "closed", "waiting"]),
            "closed_at": row["opened"] + timedelta(3),
            "tier": 1 + row["escalate"],
            "fee": rng.random() if row["escalate"] else None,
            "exported": date(2024, 1 + 6 * row["escalate"], 1) + timedelta(rng.randrange(90)),
        }
    assert list(read_state(tmp_path, rows)) == ["text", *FACTS]


def test_columns_that_tell_nothing_or_only_drift_leave_the_state_a_text(tmp_path):
    def drifts(row, is_angry, rng):
        return rng.random() < (0.2 if row["opened"] < date(2024, 2, 20) else 0.7)

    for decide in (lambda row, is_angry, rng: is_angry, drifts):
        rows = draw_rows(decide)
        assert read_state(tmp_path, rows) == rows[0]["text"]


def test_the_state_has_no_column_that_the_test_file_lacks(tmp_path):
    rows = draw_rows(DECIDERS["amount"])
    (tmp_path / "later.json").write_text(json.dumps([{"text": "A lamp.", "amount": 3, "escalate": False}]))
    assert list(read_state(tmp_path, rows, test=str(tmp_path / "later.json"))) == ["text", "amount"]


def test_one_column_of_numbers_is_still_an_object(tmp_path):
    rows = [
        {"amount": row["amount"] or 1, "escalate": row["escalate"]} for row in draw_rows(DECIDERS["amount"])
    ]
    assert read_state(tmp_path, rows) == {"amount": "1"}


def test_files_data_frames_and_callers_give_the_same_features(tmp_path):
    rows = draw_rows(DECIDERS["amount"], 80)
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    files = {
        "t.csv": table(cells),
        "t.xlsx": workbook(Data=cells),
        "t.parquet": parquet(rows),
        "t.json": json.dumps(rows, default=str),
    }
    states = {
        name: [record.state for record in start_records(tmp_path, {name: content}, labels=["escalate"])]
        for name, content in files.items()
    }
    recipe = load_recipe(tmp_path / "recipe.yaml")
    reader = RowReader(recipe, recipe.sources[0])  # as `score` and `Decider` read a row
    frame = pandas.read_csv(io.StringIO(files["t.csv"]), parse_dates=["opened"])
    listed = zip(*(_list_cells(frame[name]) for name in frame), strict=True)
    typed = [typed_row(1, dict(zip(frame, row, strict=True)), Wanted(others=True)) for row in listed]
    states["frame"] = [reader.state(row.values) for row in typed]
    states["caller"] = [
        {key: row[key] for key in sorted(["text", *FACTS]) if row[key] is not None}
        for row in json.loads(files["t.json"])
    ]
    columns = find_columns(states["t.csv"])
    assert set(columns) == set(FACTS)
    expected = [split_state(state, columns) for state in states["t.csv"]]
    for name, read in states.items():
        assert find_columns(read) == columns, name
        assert [split_state(state, columns) for state in read] == expected, name


@pytest.mark.skipif(not SHARED.is_dir(), reason="the shared data sets are not here")
@pytest.mark.parametrize(
    ("file", "label", "state"),
    [
        (
            "data/titanic/train.csv",
            "Survived",
            ["Pclass", "Sex", "Age", "SibSp", "Parch", "Fare", "Embarked"],
        ),
        ("data/complaints/month1.csv", "product", "text"),
        ("data/smart_home/train.csv", "action", "command"),
        ("inputs/emoji.csv", "mood", "text"),
    ],
)
def test_the_state_of_real_files(tmp_path, file, label, state):
    (tmp_path / "recipe.yaml").write_text(starter_recipe(str(SHARED / file), labels=[label]))
    found = load_recipe(tmp_path / "recipe.yaml").sources[0].state
    assert (list(found) if isinstance(found, dict) else found) == state
