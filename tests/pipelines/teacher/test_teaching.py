"""From unlabelled rows to a student, on real Ray. The teacher is the toy task's trained model."""

import json
import logging
from pathlib import Path

import pytest

from branchwise import Decider, InputError
from branchwise.artifacts.dataset import Dataset
from branchwise.contract.records import Record
from branchwise.formats.dataset import SPLITS
from branchwise.formats.decision_log import LogEntry, dump_line
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.promote import Gate
from branchwise.loading.resolve import fetch_model
from branchwise.registry.versions import Registry
from branchwise.storage.location import Location
from branchwise_pipelines.ingest import job
from branchwise_pipelines.ingest.reviews import KEY, review_key
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe
from branchwise_pipelines.score import job as scoring
from branchwise_pipelines.score.folder import ScoreFolder
from branchwise_pipelines.score.plan import make_plan
from logged import answered, decision, outcome, write_log
from mock_teacher import answering, mock_teacher
from toy_task import QUESTIONS, boxes, write_pile

pytestmark = pytest.mark.usefixtures("cluster")

BOXES = boxes(500)
UNLABELLED = [(text, "") for text in BOXES]


def ingested(path, *overrides):
    place, manifest = job.ingest(load_recipe(path, overrides))
    dataset = Dataset(place)
    records = [(split, record) for split in SPLITS for _, record in dataset.records(split)]
    return manifest, records


@pytest.fixture(scope="module")
def student(trained, backbone_of, tmp_path_factory):
    teacher = trained["model"]
    keys = {"teacher": teacher, "escalate": {"to": teacher, "share": 0.2}, "splits": {"calibration": 0.25}}
    rows = [(f"{text} box", "") for text in BOXES]  # none that the teacher trained on
    return run_recipe(
        load_recipe(write_pile(tmp_path_factory.mktemp("student"), backbone_of("bert"), rows, **keys))
    )


def test_a_student_learns_what_its_teacher_knows(student, trained):
    new = boxes(60, seed=1)
    requests = [{"state": f"{text} box", "x_ask": "all"} for text in new]
    answers = [
        response["answers"]["colour"] for response in Decider.load(student.model).decide_many(requests)
    ]
    own = [
        (answer, colour)
        for answer, colour in zip(answers, new.values(), strict=True)
        if "x_escalated" not in answer
    ]
    assert len(own) > 30
    assert sum(answer["choice"] == colour for answer, colour in own) > 0.9 * len(own)
    assert fetch_model(student.model).manifest.lineage.teachers == [trained["model"]]


def test_agreement_is_never_called_accuracy(student, trained):
    assert student.dump()["agreement_with"] == [trained["model"]]
    assert student.dump()["agreement"] > 0.9
    assert "accuracy" not in json.dumps(student.dump() | {"failed_rules": []})
    version = Registry().resolve(student.model)
    assert "test.agreement" in version.metrics
    assert not [name for name in version.metrics if name.endswith((".accuracy", ".ece", ".nll"))]
    page = Path(student.report).read_text()
    assert "on agreement alone" in page and "Accuracy" not in page


def test_the_gate_marks_a_version_with_no_real_labels_and_a_policy_can_refuse_it(student, trained, tmp_path):
    (tmp_path / "policy.yaml").write_text("at_least: {real_labels: 30}")
    verdict = Gate(load_policy(tmp_path / "policy.yaml")).promote(student.model, is_dry_run=True)
    assert verdict.agreement_with == [trained["model"]]
    assert "no real held-out labels" in verdict.notes[0] and "judged together with" in verdict.notes[1]
    assert "at_least.real_labels" in [rule.name for rule in verdict.rules if not rule.passed]
    assert not [rule for rule in student.failed_rules if "real_labels" in rule]


def test_the_guard_of_a_new_version_flags_its_share_and_another_topic(student):
    decider = Decider.load(student.model)
    responses = decider.decide_many([{"state": f"{text} box", "x_ask": "all"} for text in boxes(300, seed=2)])
    assert sum("x_warnings" in response for response in responses) < 0.08 * 300
    response = decider.decide({"state": "which which which what is is", "x_ask": "all"})
    assert "off_topic" in [warning["type"] for warning in response["x_warnings"]]
    assert response["answers"]["colour"]["x_escalated"] == "off_topic"


def test_score_says_who_gave_each_answer(student, tmp_path):
    (tmp_path / "new.csv").write_text("text\n" + "".join(f"{text} box\n" for text in boxes(40, seed=3)))
    out = Location.at(tmp_path / "scores")
    plan = make_plan(student.model, str(tmp_path / "new.csv"), output="csv", out=out)
    scoring.score(plan, ScoreFolder.claim(out, plan, 100), actors=1)
    (scores,) = (tmp_path / "scores").glob("*.csv")
    header, *lines = (line.split(",") for line in scores.read_text("utf-8-sig").splitlines())
    assert {line[header.index("colour.model")] for line in lines} == {"pile/1", "boxes/1"}


def test_a_teacher_is_never_asked_twice_and_says_first_how_many_calls_it_needs(
    student, trained, backbone, tmp_path
):
    rows = [(f"{text} box", "") for text in BOXES]
    path = write_pile(
        tmp_path, backbone, [*rows, ("red and red", ""), ("red and red", "")], teacher=trained["model"]
    )
    with pytest.raises(InputError, match=r"would get 1 calls, and teacher.most_calls is 0"):
        ingested(path, "teacher.most_calls=0")
    manifest, records = ingested(
        write_pile(tmp_path, backbone, rows, teacher=trained["model"]), "teacher.most_calls=0"
    )
    assert manifest.taught == {trained["model"]: 500}
    _, record = records[0]
    direct = Decider.load(trained["model"]).decide({"state": record.state, "x_ask": ["colour"]})
    assert record.questions["colour"].target == pytest.approx(
        direct["answers"]["colour"]["probabilities"], abs=1e-5
    )


def test_a_models_guesses_train_nothing_and_are_counted(trained, backbone, tmp_path, caplog):
    questions = {"colour": QUESTIONS["colour"], "heavy": {"type": "noul", "instructions": "is it heavy"}}
    source = {"files": "pile.csv", "state": "text", "questions": questions}
    rows = [*UNLABELLED[:20], ("совсем другой текст", "")]
    manifest, records = ingested(
        write_pile(tmp_path, backbone, rows, teacher=trained["model"], sources=[source])
    )
    assert [list(record.questions) for _, record in records] == [["colour"]] * 20
    assert (manifest.taught, manifest.total("filtered")) == ({trained["model"]: 20}, 1)
    assert "21 to 'heavy' (script, untrained_question), 1 to 'colour' (script)" in caplog.text


def test_a_data_set_is_reused_only_while_an_endpoint_says_the_same(backbone, tmp_path):
    first = UNLABELLED[0][0]
    with mock_teacher() as server:
        path = write_pile(tmp_path, backbone, UNLABELLED[:20], teacher=server.url, tolerated_rejects=0.1)
        server.reply = lambda body: (403, b"Blocked", {}) if body["state"] == first else answering(body)
        place, blocked = job.ingest(load_recipe(path))
        reject = json.loads((place / "rejects.jsonl").read_bytes())
        assert reject["line"] == 2 and "403: 'Blocked'" in reject["reason"]
        assert job.ingest(load_recipe(path))[0] == place
        server.reply = lambda body: answering(body, "big/8")
        renewed, _ = ingested(path)
    assert (blocked.taught, renewed.taught) == (
        {f"big/7 at {server.url}": 19},
        {f"big/8 at {server.url}": 20},
    )


def test_a_renamed_questions_column_stops_ingest_before_the_teacher_is_asked(backbone, tmp_path):
    text = UNLABELLED[0][0]
    key = review_key(
        "teach", Record(state=text, questions={"q": QUESTIONS["round"] | {"label": True}}).state_hash()
    )
    (tmp_path / "sheet.csv").write_text(f"hue,hue suggested,{KEY}\nred,blue,{key}\n")
    with mock_teacher() as server, pytest.raises(InputError, match="the column 'hue' holds answers"):
        ingested(write_pile(tmp_path, backbone, UNLABELLED[:5], teacher=server.url, reviewed="sheet.csv"))
    assert not server.calls


def test_real_labels_outrank_a_teacher_and_calibrate_one_that_has_no_temperature(backbone, tmp_path, caplog):
    labelled = list(BOXES.items())[:60]
    twin = labelled[0][0].upper()
    path = write_pile(
        tmp_path, backbone, [*labelled, (twin, ""), *UNLABELLED[60:300]], teacher=f"base:{backbone}"
    )
    with caplog.at_level(logging.INFO):
        manifest, records = ingested(path)
    assert "which give it a temperature" in caplog.text
    assert sum(manifest.taught.values()) == 240
    by_state = {record.state: (split, record) for split, record in records}
    for state, colour in [*labelled, (twin, labelled[0][1])]:
        question = by_state[state][1].questions["colour"]
        assert (question.label, question.target, question.taught_by) == (colour, None, None)
    training = [record for split, record in records if split == "train"]
    taught = sum(record.weight for record in training if record.questions["colour"].taught_by)
    assert taught == pytest.approx(
        sum(not record.questions["colour"].taught_by for record in training), abs=1.5
    )


def test_a_decision_log_teaches_only_what_a_larger_model_or_an_outcome_said(backbone, tmp_path):
    small, large = "models:/small/1", "models:/large/1"

    def logged(state, model, by=None):
        return decision(
            state, model=model, colour=answered(QUESTIONS["colour"], [0.7, 0.2, 0.1], "red", answered_by=by)
        )

    served, corrected, erased = (logged(state, large) for state in ("served", "corrected", "erased"))
    escalated = [logged(f"escalated {number}", small, by=large) for number in range(50)]
    rare = decision(
        "rare", model=small, round=answered(QUESTIONS["round"], [0.5, 0.5], "true", answered_by=large)
    )
    decisions = [served, corrected, erased, logged("its own", small, by=small), rare, *escalated]
    log = write_log(tmp_path / "log", decisions, [outcome(corrected, label="blue")])
    log.append("erased", [dump_line(LogEntry(request_id=erased.request_id))])
    manifest, records = ingested(write_pile(tmp_path, backbone, [], sources=[{"decisions": "log"}]))

    answers = {record.state: record.questions["colour"] for _, record in records}
    assert answers.keys() == {"served", "corrected", *(each.state for each in escalated)}
    assert (answers["served"].target, answers["served"].taught_by) == (
        {"red": 0.7, "green": 0.2, "blue": 0.1},
        large,
    )
    assert (answers["corrected"].label, answers["corrected"].taught_by) == ("blue", None)
    assert {split for split, record in records if record.state.startswith("escalated")} == {"train"}
    assert manifest.taught == {large: 51} and manifest.total("filtered") == 2
