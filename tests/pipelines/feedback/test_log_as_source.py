"""What a decision log teaches: every outcome, and no guess."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from answers import save_checkpoint
from branchwise.contract.records import Record
from branchwise.contract.trained import TrainedQuestion
from branchwise.formats.dataset import SPLITS
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.revisions import write_revision
from branchwise_pipelines.decision_log.outcomes import KnownOutcome
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.ingest.sources import list_inputs
from branchwise_pipelines.recipe.schema import Recipe
from logged import START, answered, decision, match, outcome, write_log
from toy_task import COLOURS, QUESTIONS

SMALL, LARGE = "models:/small/1", "models:/large/1"


@pytest.fixture(autouse=True)
def own_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "storage"))


def colour(**more):
    return answered(QUESTIONS["colour"], [0.7, 0.2, 0.1], "red", **more)


def shape(**more):
    return answered(QUESTIONS["round"], [0.1, 0.9], "true", **more)


def make_recipe(folder, *others, **keys):
    return Recipe(name="own", data_root=folder, sources=[{"decisions": "log"}, *others], **keys)


def make_records(folder, *others, **keys):
    entries = kept_entries(make_recipe(folder, *others, **keys))
    return [Record.model_validate_json(entry["record"]) for entry in entries if entry["source"] == 0]


def asked(records):
    return {record.state: set(record.questions) for record in records}


def flagged(logged):
    return logged.model_copy(update={"warnings": ["novelty"]})


def knowing_colour(folder, backbone):
    manifest = Manifest.read(save_checkpoint(folder, backbone))
    manifest.spec.questions = [TrainedQuestion.build("colour", QUESTIONS["colour"])]
    write_revision(folder, manifest)
    return str(folder)


def test_a_guess_teaches_nothing_and_an_outcome_on_it_does(tmp_path, caplog):
    guess = shape(warnings=["untrained_question"])
    checked = flagged(decision("checked", fraud=guess))
    decisions = [
        decision("sound", colour=colour()),
        decision("beside a guess", colour=colour(), fraud=guess),
        decision("new option", colour=colour(warnings=["untrained_option"])),
        flagged(decision("flagged", colour=colour())),
        flagged(decision("escalated", model=SMALL, colour=colour(answered_by=LARGE))),
        decision("both guess", model=SMALL, colour=colour(answered_by=LARGE, warnings=["untrained_option"])),
        decision("failed", model=SMALL, colour=colour(answered_by=SMALL, warnings=["escalation_failed"])),
        checked,
    ]
    write_log(tmp_path / "log", decisions, [outcome(checked, "fraud", label=False)])
    labelled = {"state": "old", "questions": {"c": QUESTIONS["colour"] | {"label": "red"}}}
    (tmp_path / "old.jsonl").write_text(json.dumps(labelled))
    records = make_records(tmp_path, {"files": "old.jsonl"})
    assert asked(records) == {
        **{state: {"colour"} for state in ("sound", "beside a guess", "escalated")},
        "checked": {"fraud"},
    }
    assert records[-1].questions["fraud"].label is False
    assert "guesses (untrained_question): 1, to 'fraud' (1)." in caplog.text
    assert "guesses (untrained_option): 2, to 'colour' (2)." in caplog.text
    assert "no other source asks" in caplog.text and "Their answers: 'fraud' (1)." in caplog.text


def test_an_entry_without_warnings_is_judged_by_the_version_that_answered(tmp_path, backbone, caplog):
    model, now = str(tmp_path / "model"), time.time() + 3600 - START
    answers = {"colour": colour(warnings=None), "fraud": shape(warnings=None)}
    decisions = [
        decision("by the model", now, model, **answers),
        decision("by an earlier one at its path", 0, model, **answers),
        decision("by a chat model", now, "chat:org/chat@0", **answers),
    ]
    write_log(tmp_path / "log", decisions)
    assert asked(make_records(tmp_path)) == {"by a chat model": {"colour", "fraud"}}
    assert f"only {model} as it was then could tell" in caplog.text
    without_it = list_inputs(make_recipe(tmp_path))[0].origin.version()

    knowing_colour(tmp_path / "model", backbone)
    assert asked(make_records(tmp_path)) == {
        "by the model": {"colour"},
        "by a chat model": {"colour", "fraud"},
    }
    assert list_inputs(make_recipe(tmp_path))[0].origin.version() != without_it


@pytest.mark.parametrize("escalated", [0, 1, 49, 50])
@pytest.mark.parametrize("count", [3, 200])
def test_no_escalation_costs_an_outcome(tmp_path, count, escalated):
    decisions = [
        decision(f"state {n}", model=SMALL, colour=colour(answered_by=LARGE if n < escalated else SMALL))
        for n in range(count)
    ]
    write_log(tmp_path / "log", decisions * 2, [outcome(each, label="blue") for each in decisions])
    assert [record.questions["colour"].label for record in make_records(tmp_path)] == ["blue"] * count


def test_a_rare_question_teaches_only_if_the_parent_trained_on_it(tmp_path, backbone, caplog):
    answers = {"colour": colour(answered_by=LARGE), "fraud": shape(answered_by=LARGE)}
    write_log(tmp_path / "log", [decision("one", model=SMALL, **answers)])
    parent = knowing_colour(tmp_path / "parent", backbone)
    assert asked(make_records(tmp_path, start_from=parent)) == {"one": {"colour"}}
    assert "fewer than 50 states to learn from: 1, to 'fraud' (1)." in caplog.text


def test_an_outcome_beside_an_escalated_answer_goes_to_the_split_of_its_state(tmp_path):
    answers = {"colour": colour(answered_by=SMALL), "fraud": shape(answered_by=LARGE)}
    pairs = [
        (decision(f"state {n}", model=SMALL, **answers), decision(f"state {n}", colour=colour()))
        for n in range(60)
    ]
    write_log(tmp_path / "log", sum(pairs, ()), [outcome(first, label="blue") for first, _ in pairs])
    splits = [entry["split"] for entry in kept_entries(make_recipe(tmp_path))]
    assert splits[::2] == splits[1::2] and SPLITS.index("test") in splits


def test_a_label_that_recurs_off_the_menu_is_kept_and_the_rest_are_counted(tmp_path, caplog):
    labels = ["pink", "pink", "Pink", "pink", "pink ", "blue", "bleu", "bleu"]
    decisions = [decision(f"state {n}", colour=colour()) for n in range(len(labels) + 1)]
    reviewed = decision("reviewed", colour=colour(acted_on=None))
    told = [outcome(each, label=label) for each, label in zip(decisions, labels, strict=False)]
    told += [outcome(decision(), label="red"), outcome(reviewed, was_right=False)]
    write_log(tmp_path / "log", [*decisions, reviewed], told)
    *labelled, taught = (record.questions["colour"] for record in make_records(tmp_path))
    assert [question.label for question in labelled] == ["pink"] * 5 + ["blue"]
    assert {tuple(question.outcomes) for question in labelled} == {(*COLOURS, "pink")}
    assert (taught.outcomes, taught.label) == (COLOURS, None)  # its teacher never saw the new option
    for said in (
        "which are added: 'pink' (5).",
        f"used: 2, such as that of {decisions[6].request_id}, with the label 'bleu' (2).",
        "The reason: no such decision",
        "Send them again with a `label`",
        "may say that they were wrong: 3, to 'colour' (3).",
    ):
        assert said in caplog.text


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*COLOURS, "pink", "grey"]), min_size=1, unique=True))
def test_the_latest_label_stands_or_is_reported_and_never_gives_way_to_an_earlier_one(labels):
    logged = decision()
    (case,), counts = match([logged], [outcome(logged, label=label) for label in labels])
    if labels[-1] in COLOURS:
        assert (case.known, counts.examples) == ({"colour": KnownOutcome(labels[-1])}, [])
    else:
        assert (case.known, [each["label"] for each in counts.examples]) == ({}, labels[-1:])
    assert counts.fates.total() == len(labels)
