"""A version is judged on its training rows by their stored out-of-fold answers, and never by its engine."""

import pytest
import torch
from safetensors.numpy import save

from answers import predicted, save_checkpoint
from branchwise import InputError
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.folds import OUT_OF_FOLD, OutOfFold
from branchwise.contract.records import Record
from branchwise.lifecycle.judge import Champion, judge
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import fair_records
from branchwise.loading.resolve import fetch_model

STORED = [predicted("choice", 4.0 * torch.eye(3)[row % 3], row % 3, f"secret {row}") for row in range(40)]
RECORDS = [("a file", each.record) for each in STORED]


def save_model(folder, backbone, stored):
    save_checkpoint(folder, backbone, trained_on=[each.record for each in STORED])
    OutOfFold.collect(stored).write(folder)
    return fetch_model(folder)


@pytest.fixture(scope="module")
def model(backbone, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), backbone, STORED)


def with_menu(record, names):
    question = record.questions["choice"].model_copy(update={"criteria": dict.fromkeys(names)})
    return "a file", record.model_copy(update={"questions": {"choice": question}})


def test_stored_answers_follow_the_menus_order_and_new_states_go_to_the_engine(model):
    new = ("a file", predicted("choice", [0, 0, 0], 0, "a new state").record)
    records = [with_menu(STORED[0].record, ["option 1", "option 2", "option 0"]), new]
    predictor = LocalPredictor()
    first, second = predictor.predict(model, records)
    assert (first.logits.tolist(), first.is_cross_validated, second.is_cross_validated) == (
        [0, 0, 4],
        True,
        False,
    )
    served = predictor.predict_as_served(model, records)
    assert torch.allclose(second.logits, served[1].logits, atol=1e-4)
    assert not torch.allclose(first.logits, served[0].logits)
    assert b"secret" not in (model.checkpoint.folder / OUT_OF_FOLD).read_bytes()


def test_another_question_has_no_fair_answer_on_a_training_row(model):
    assert fair_records(RECORDS, model) == RECORDS
    assert not fair_records([with_menu(STORED[0].record, ["option 0", "option 1"])], model)


def test_at_another_precision_a_stored_answer_moves_as_the_served_one_does(model):
    rounded, predictor = model.with_manifest(precision="bf16"), LocalPredictor()
    (served,), (exact,) = (predictor.predict_as_served(each, RECORDS[:1]) for each in (rounded, model))
    (judged,) = predictor.predict(rounded, RECORDS[:1])
    assert judged.is_cross_validated and not torch.equal(judged.logits, STORED[0].logits)
    assert torch.allclose(judged.logits - STORED[0].logits, served.logits - exact.logits, atol=1e-4)


def test_a_state_in_two_groups_is_left_out():
    twins = [predicted("noul", [0.0, 1.0], True, "the same", group=group) for group in "ab"]
    assert not OutOfFold.collect(twins)
    assert OutOfFold.collect(twins[:1])


def test_each_turn_of_a_conversation_has_its_own_answer():
    record = Record.model_validate(
        STORED[0].record.model_dump() | {"state": ["a", "b"], "conversation": True}
    )
    turns = [predicted("choice", [float(turn), 0.0, 0.0], 0) for turn in (1, 2)]
    for turn, prediction in enumerate(turns, start=1):
        prediction.record, prediction.turn = record, turn
    assert [row[0] for row in OutOfFold.collect(turns).find(record, record.questions["choice"])] == [1, 2]


def test_two_versions_of_the_same_rows_are_compared_where_both_have_answers(model, backbone, tmp_path):
    champion = Champion("the champion", save_model(tmp_path, backbone, STORED[5:]), RECORDS[5:])
    result = judge(model, RECORDS, load_policy(), champion, LocalPredictor())
    assert (result.verdict.failed_rules, result.verdict.cross_validated) == ([], True)
    assert {(gap.questions, gap.candidate - gap.champion) for gap in result.differences} == {(35, 0)}
    assert any("cross-validated" in note for note in result.notes)


@pytest.mark.parametrize(
    ("content", "message"), [(b"cut", "is damaged"), (save({}, {"format_version": "2"}), "format version 2")]
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, content, message):
    (tmp_path / OUT_OF_FOLD).write_bytes(content)
    with pytest.raises(InputError, match=message):
        OutOfFold.read(Checkpoint(tmp_path))
