"""Which of a review sheet's columns hold answers, after a person has retitled, added or deleted some."""

import json

import pytest

from branchwise import InputError
from branchwise.contract.records import Record
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.ingest.reviews import KEY, review_key
from branchwise_pipelines.recipe.load import load_recipe
from toy_task import write_pile

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which?", "criteria": ["billing", "sales"]},
    "wants_call": {"type": "noul", "instructions": "Call?"},
}
ANSWERS = {"team": "sales", "wants_call": True}
TEAM = {"team": "sales", "team suggested": "", "team probability": ""}
CALL = {"wants_call": "yes", "wants_call suggested": "", "wants_call probability": ""}
STATE_HASH = Record(state="hello", questions={"q": QUESTIONS["wants_call"] | {"label": True}}).state_hash()


@pytest.fixture
def labels(tmp_path):
    def labels(*sheets, questions=QUESTIONS):
        names = [f"{number}.csv" for number in range(len(sheets))]
        for name, cells in zip(names, sheets, strict=True):
            row = {"text": "hello", **cells, "source": "pile.csv", KEY: review_key("random", STATE_HASH)}
            (tmp_path / name).write_text(f"{','.join(row)}\n{','.join(row.values())}\n")
        source = {"files": "pile.csv", "state": "text", "questions": questions}
        keys = {"sources": [source], "reviewed": names, "teacher": "http://127.0.0.1:1"}
        recipe = load_recipe(write_pile(tmp_path, "unused/backbone", [("hello", "")], **keys))
        (entry,) = kept_entries(recipe)
        return {name: each.get("label") for name, each in json.loads(entry["record"])["questions"].items()}

    return labels


@pytest.mark.parametrize(
    "cells",
    [
        {"Wants Call": "yes", "Wants Call suggested": "", "Wants Call probability": ""},
        {"Wants Call": "yes", "wants_call suggested": ""},
        {"wantsCall?": "yes"},
        {"wants_call": "", "wants-call": "yes"},
        CALL | {"notes": "hm", "checked": "yes", "fix suggested": "none", "second opinion": "billing"},
        CALL | {"dropped": "", "dropped suggested": ""},
    ],
)
def test_a_retitled_column_matches_and_a_persons_own_is_ignored(labels, cells):
    assert labels(TEAM | cells) == ANSWERS


def test_a_later_sheet_overrules_an_earlier_one_under_any_title(labels):
    assert labels(TEAM | CALL | {"wants_call": "no"}, {"Wants Call": "yes"}) == ANSWERS


def test_questions_with_like_ids_keep_their_own_columns(labels):
    questions = dict.fromkeys(["c", "c#", "c_now"], QUESTIONS["wants_call"])
    cells = {"c": "yes", "c suggested": "", "c now": "no", "c#": "no", "c# suggested": "", "c_now": ""}
    assert labels(cells, questions=questions) == {"c": True, "c#": False, "c_now": None}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (CALL | {"queue": "sales", "queue suggested": ""}, "line 2: the column 'queue' holds answers, but"),
        (CALL | {"queue": "Sales"}, "the column 'queue' holds answers"),
        ({"team": "sales", "phone": "yes"}, "the column 'phone' holds answers"),
        (
            TEAM | {"Phone them": "yes", "wants_call suggested": ""},
            "'wants_call suggested', but.*'Phone them'",
        ),
        (TEAM | CALL | {"Wants Call": "no"}, "'wants_call' and 'Wants Call' answer 'wants_call' differently"),
        (TEAM | CALL | {"team": "", "team suggested": "sales"}, "move its answer from 'team suggested'"),
    ],
)
def test_an_answer_that_no_question_would_get_is_named(labels, cells, message):
    with pytest.raises(InputError, match=message):
        labels(cells)


def test_a_renamed_choice_whose_options_come_from_the_labels_is_noticed(tmp_path):
    (tmp_path / "sheet.csv").write_text(f"team,{KEY}\nsales,{review_key('random', STATE_HASH)}\n")
    source = {
        "files": "pile.csv",
        "state": "text",
        "questions": {"queue": {"type": "choice", "label": "colour"}},
    }
    rows = [("hello", "billing"), ("bye", "sales")]
    recipe = load_recipe(
        write_pile(tmp_path, "unused/backbone", rows, sources=[source], reviewed="sheet.csv")
    )
    with pytest.raises(InputError, match="the column 'team' holds answers, but matches no question"):
        kept_entries(recipe)
