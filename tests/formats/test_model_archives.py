"""A stored model gives the answers that it gave. A failure is mended in the code, never in the archive."""

import json
import tarfile

import numpy as np
import pytest

from archives import ARCHIVES
from branchwise import Decider
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.dataset import Dataset
from branchwise.artifacts.folds import WORDS_OUT_OF_FOLD, OutOfFold
from branchwise.formats.decision_log import DecisionLog
from branchwise.formats.manifest import Manifest
from branchwise.formats.takeover import TrafficCase
from branchwise.formats.teacher_answers import make_answer_key
from branchwise.loading.endpoints import require_allowed
from branchwise_pipelines.ingest.preview import first_records
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.retrain.folder import TRAFFIC, RetrainingFolder
from branchwise_pipelines.retrain.ledger import Ledger
from branchwise_pipelines.teacher.asking import ask, make_answerer, read_logits
from tiny import numbers

MODELS = {
    "blended-2": ["blended"],
    "encoder-1": ["apart", "joint"],
    "foreign-1": ["chat", "any2jev", "kev", "laya", "jev"],
    "onnx-1": ["onnx"],
    "optimised-1": ["causal", "encoder"],
    "pair-2": ["pair"],
    "probed-2": ["probed"],
    "student-2": ["student"],
    "taught-1": ["student"],
    "worded-2": ["worded"],
}


@pytest.mark.parametrize(("archive", "model"), [(name, model) for name in MODELS for model in MODELS[name]])
def test_a_model_gives_the_answers_that_it_gave(archive, model, tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / f"{archive}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    stored = json.loads((tmp_path / "expected.json").read_text())
    # Another machine's fp32 may tip some of int8's integers, so the numbers are those of fp32.
    responses = Decider.load(tmp_path / model, precision="fp32").decide_many(stored["requests"])
    for response, expected in zip(responses, stored[model], strict=True):
        assert response["usage"] == expected["usage"]
        for name, answer in expected["answers"].items():
            assert numbers(response["answers"][name]) == pytest.approx(numbers(answer), abs=1e-5)
            assert response["answers"][name].get("x_escalated") == answer.get("x_escalated")
            assert response["answers"][name].get("x_action") == answer.get("x_action")
            assert response["answers"][name].get("x_model") == answer.get("x_model")


def test_an_onnx_exports_int8_graph_still_runs(tmp_path):
    with tarfile.open(ARCHIVES / "onnx-1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    stored = json.loads((tmp_path / "expected.json").read_text())
    responses = Decider.load(tmp_path / "onnx").decide_many(stored["requests"])
    for response, expected in zip(responses, stored["int8"], strict=True):
        for name, answer in expected["answers"].items():
            assert numbers(response["answers"][name]) == pytest.approx(numbers(answer), abs=0.02)


def test_out_of_fold_answers_promises_and_unlabelled_states_are_still_read(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / "blended-2.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    stored = json.loads((tmp_path / "expected.json").read_text())
    responses = Decider.load(tmp_path / "blended").decide_many(stored["requests"])
    warnings = [response.get("x_warnings") for response in stored["blended"]]
    assert any(warnings) and [response.get("x_warnings") for response in responses] == warnings
    dataset = Dataset.at(tmp_path / "dataset")
    assert len(dataset.unlabelled_states()) == dataset.manifest().unlabelled > 50
    out_of_fold = OutOfFold.read(Checkpoint(tmp_path / "blended"))
    records = [record for _, record in dataset.records("train")]
    right = [
        out_of_fold.find(record, record.questions["colour"])[0].argmax() == record.questions["colour"].gold()
        for record in records
    ]
    assert np.mean(right) > 0.9


def test_a_words_tiers_out_of_fold_answers_are_still_read(tmp_path):
    with tarfile.open(ARCHIVES / "worded-2.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    out_of_fold = OutOfFold.read(Checkpoint(tmp_path / "worded"), WORDS_OUT_OF_FOLD)
    asked = [
        (record, record.questions["colour"])
        for _, record in Dataset.at(tmp_path / "dataset").records("train")
    ]
    assert (
        np.mean([out_of_fold.find(record, each)[0].argmax() == each.gold() for record, each in asked]) > 0.8
    )


@pytest.mark.parametrize("model", MODELS["optimised-1"])
def test_an_optimised_model_keeps_its_depth_and_its_precision(model, tmp_path):
    with tarfile.open(ARCHIVES / "optimised-1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    manifest = Manifest.read(tmp_path / model)
    assert (manifest.spec.layers, manifest.precision) == (1, "int8")


def test_a_teachers_answers_a_review_sheet_and_an_escalated_decision_are_still_read(
    tmp_path, monkeypatch, caplog
):
    with tarfile.open(ARCHIVES / "taught-1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe(tmp_path / "pile.yaml", ["teacher.most_calls=0"])
    records = [record for _, record in Dataset.at("dataset").records("train")]
    taught = [record for record in records if record.questions["colour"].taught_by == recipe.teacher.model]
    answers = ask(make_answerer(recipe.teacher), taught)
    assert len(taught) > 90
    for record in taught:
        question = record.questions["colour"]
        logits = read_logits(answers[make_answer_key(record.state, question)], question.outcomes)
        assert np.exp(logits) == pytest.approx(question.distribution())

    overrides = ["teacher=null", "reviewed=sheet.csv", "sources.1.decisions=log"]
    reviewed = list(map(json.loads, first_records(load_recipe(tmp_path / "pile.yaml", overrides), 100)))
    assert len(reviewed) == json.loads((tmp_path / "expected.json").read_text())["reviewed"]
    assert all(record["questions"]["colour"]["label"] in record["state"] for record in reviewed)
    # An untrained model gave the logged answer, so it is read but does not teach.
    assert recipe.teacher.model in caplog.text and "1, to 'colour'" in caplog.text


def test_a_students_log_ledger_and_unfinished_pass_are_still_read(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / "student-2.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    manifest, folder = Manifest.read(tmp_path / "student"), RetrainingFolder("student")
    stored, counted = Ledger.load(folder, manifest.escalation.to), Ledger(teacher=manifest.escalation.to)
    counted.catch_up(DecisionLog.open(str(tmp_path / folder.find_log())), "student", manifest.takeover)
    assert stored.questions == counted.questions
    assert [(each.audit.checked, each.audit.recent) for each in stored.questions.values()] == [(10, [5])]
    assert stored.count_new(manifest.takeover, folder.recall()) == folder.find_plan().new == 110
    lines = (folder.current_pass / TRAFFIC).read_bytes().splitlines()
    assert {TrafficCase.model_validate_json(line).teacher for line in lines} == {"true"}
    manifest.escalation.to = "http://127.0.0.1:9"
    require_allowed(manifest, "student")
