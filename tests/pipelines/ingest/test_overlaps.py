"""A state or group is the same however Unicode writes it, though its stored hash is not."""

import unicodedata

import pytest

from branchwise_pipelines.ingest.entries import as_table
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.ingest.splits import find_shared, overlap_reasons
from shown import make_recipe, shown, table

SOURCE = {
    "files": {"train": "train.csv", "test": "test.csv"},
    "state": "text",
    "questions": {"y": {"type": "noul", "instructions": "Good?", "label": "y"}},
}


def decomposed(text):
    return unicodedata.normalize("NFD", text)


@pytest.fixture
def recipe(tmp_path):
    train = [["The café was shut", "a"], ["Box 12", "b"], ["Cold soup", "José"], ["The cafe was shut", "c"]]
    test = [[decomposed("THE CAFÉ was shut"), "d"], ["Box \uff11\uff12", "e"], ["Fine", decomposed("José")]]
    files = {
        f"{split}.csv": table([["text", "who", "y"], *([*row, "no"] for row in rows)])
        for split, rows in {"train": train, "test": test}.items()
    }
    return make_recipe(tmp_path, files, SOURCE | {"group": "who"}, splits={"validation": 0, "calibration": 0})


def test_other_forms_of_a_state_or_group_overlap(recipe):
    entries = as_table(kept_entries(recipe))
    assert overlap_reasons(entries, find_shared(entries)) == {
        row: f"dropped from train: its {what} is also in test."
        for row, what in enumerate(["state", "state", "group"])
    }


def test_a_state_that_was_trained_on_is_known_in_its_other_form(recipe):
    composed, _, _, plain, other, *_ = shown(recipe)
    assert composed.state_hash() != other.state_hash()
    assert other.is_among({composed.state_hash()}) and composed.is_among({other.state_hash()})
    assert not plain.is_among({composed.state_hash(), other.state_hash()})


@pytest.mark.parametrize(
    ("plan", "kinds", "dropped"), [("Gold", 5, 0), ("Gold", 1000, 20), ("I would like the gold plan", 5, 100)]
)
def test_rows_of_a_table_that_coincide_are_no_copies(tmp_path, plan, kinds, dropped):
    rows = [[plan, n % kinds, "no"] for n in range(100)]
    files = {
        f"{split}.csv": table([["plan", "age", "y"], *rows[:count]])
        for split, count in {"train": 100, "test": 20}.items()
    }
    source = SOURCE | {"state": ["plan", "age"]}
    entries = as_table(
        kept_entries(make_recipe(tmp_path, files, source, splits={"validation": 0, "calibration": 0}))
    )
    assert len(overlap_reasons(entries, find_shared(entries))) == dropped
