"""What a student counts in its log, and which of the log's rows may train it or set its thresholds."""

import json
from types import SimpleNamespace

import pytest

from branchwise.formats.decision_log import dump_line
from branchwise.formats.takeover import Takeover
from branchwise_pipelines.retrain import student
from branchwise_pipelines.retrain.folder import TRAFFIC, Memory, RetrainingFolder
from branchwise_pipelines.retrain.ledger import MAX_COUNTED, MAX_LEARNED, Ledger
from branchwise_serve.control import learner
from logged import answered, decision, outcome, write_log
from toy_task import QUESTIONS

TEACHER, NAME = "models:/big/1", "big-student"
PROMISE = Takeover(agreement=0.9)


@pytest.fixture(autouse=True)
def own_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "storage"))


def taught(state, reason="untrained", question=QUESTIONS["round"], seconds=0, **teaching):
    more = {"answered_by": TEACHER, "teaching": {"reason": reason, **teaching}} if reason else {}
    answer = answered(question, [0.1, 0.9], "true", **more)
    return decision(str(state), seconds, f"models:/{NAME}/1", round=answer)


def count(log, ledger=None):
    ledger = ledger or Ledger(teacher=TEACHER)
    ledger.catch_up(log, NAME, PROMISE)
    return ledger


def write_records(log, folder):
    backbone = SimpleNamespace(name="own", pinned_name="own")
    champion = SimpleNamespace(name=NAME, takeover=PROMISE, spec=SimpleNamespace(backbone=backbone))
    student.write_records(champion, count(log), log, 1, folder)
    return ([*map(json.loads, (folder / name).open())] for name in (student.RECORDS, TRAFFIC))


def test_invented_questions_take_bounded_room_and_crowd_out_none_that_recurs(tmp_path):
    invented = [taught(n, question={"type": "noul", "instructions": f"is it {n}"}) for n in range(3000)]
    decisions = [each for n, new in enumerate(invented) for each in (new, *[taught(n)] * (n % 10 == 0))]
    ledger = count(write_log(tmp_path / "log", decisions))
    assert len(ledger.questions) <= MAX_COUNTED
    assert len(ledger.list_commonest()) == MAX_LEARNED
    (ready,) = ledger.list_ready(PROMISE)
    assert ledger.questions[ready].answers == 300
    assert not count(write_log(tmp_path / "other", invented)).count_new(PROMISE, Memory())


def test_questions_that_are_no_longer_asked_give_up_their_places(tmp_path, monkeypatch):
    monkeypatch.setattr("branchwise_pipelines.retrain.ledger.HALF_LIFE", 50)
    old = [{"type": "noul", "instructions": f"was it {n}"} for n in range(MAX_LEARNED)]
    log = write_log(tmp_path / "log", [taught(n, question=each) for n in range(210) for each in old])
    ledger = count(log)
    log.append("decisions", [dump_line(taught(n)) for n in range(200)])
    assert taught(0).answers["round"].content_hash in count(log, ledger).list_ready(PROMISE)


@pytest.mark.parametrize(("one_in", "breaches"), [(3, 0), (1, 1)])
def test_a_student_that_outcomes_judge_may_differ_as_much_as_it_did(one_in, breaches, tmp_path):
    audits = [taught(n, "audit", differs=n % one_in == 0, may_differ=0.4) for n in range(100)]
    (tally,) = count(write_log(tmp_path / "log", audits)).questions.values()
    assert tally.breaches == breaches


def test_a_stored_ledger_goes_on_and_counts_each_request_once(tmp_path):
    log, folder = write_log(tmp_path / "log", [taught(n) for n in range(150)]), RetrainingFolder(NAME)
    folder.create()
    count(log).save(folder)
    log.append("decisions", [dump_line(taught(n, None)) for n in range(50)])
    ledger = count(log, count(log, Ledger.load(folder, TEACHER)))
    assert (ledger.requests, ledger.calls_saved) == (200, 50)
    assert ledger == count(log)
    (tally,) = Ledger.load(folder, "models:/big/2").questions.values()
    assert tally.random == 0  # another teacher's answers are no evidence


def test_the_hard_rows_train_and_never_set_a_threshold(tmp_path):
    kinds = ("untrained", "unsure", "audit", None)
    log = write_log(tmp_path / "log", [taught(f"{kind} {n}", kind) for kind in kinds for n in range(200)])
    records, sample = ({each["state"] for each in rows} for rows in write_records(log, tmp_path))
    assert not records & sample
    assert {state.split()[0] for state in sample} == {"untrained", "audit"}
    assert {state.split()[0] for state in records} == {"untrained", "unsure"}
    assert len(records | sample) == 600


def test_after_a_breach_only_the_teachers_later_answers_count(tmp_path):
    decisions = [taught(f"old {n}") for n in range(300)]
    decisions += [taught(f"old audit {n}", "audit", seconds=1, differs=True) for n in range(10)]
    decisions += [taught(f"new {n}", "withdrawn", seconds=2) for n in range(300)]
    log = write_log(tmp_path / "log", [])
    log.append("decisions", map(dump_line, decisions))
    (tally,) = count(log).questions.values()
    assert tally.breaches == 1
    assert {each["state"].split()[0] for rows in write_records(log, tmp_path) for each in rows} == {"new"}


def test_outcomes_replace_the_teachers_answers_and_the_hard_ones_do_not_skew_the_sample(tmp_path):
    first = [taught(f"first {n}") for n in range(200)]
    hard, easy = ([taught(f"{kind} {n}", kind) for n in range(1000)] for kind in ("unsure", None))
    outcomes = [outcome(each, "round", label=False) for each in (*hard, *easy[:250])]
    records, sample = write_records(write_log(tmp_path / "log", first + hard + easy, outcomes), tmp_path)
    real = [each for each in records if "taught_by" not in each["questions"]["round"]]
    assert {json.dumps(each["questions"]["round"]["target"]) for each in real} == {'{"false": 1.0}'}
    assert {each["state"].split()[0] for each in records if each not in real} == {"first"}
    judged = [each["state"].split()[0] for each in sample if each["label"]]
    assert 0.35 < judged.count("unsure") / len(judged) < 0.65
    assert len(judged) + len(real) == len(outcomes)


def test_a_question_whose_answers_carry_actions_stays_with_the_teacher(tmp_path):
    log = write_log(tmp_path / "log", [taught(n, has_action=True) for n in range(300)])
    assert not count(log).list_ready(PROMISE)


def test_its_own_log_loses_its_oldest_decisions_at_the_limit(tmp_path, monkeypatch):
    log = write_log(tmp_path / "log", [taught(n) for n in range(500)])
    files = log.list_stored("decisions")
    monkeypatch.setattr(learner, "MAX_LOG_BYTES", sum(file.size() for file in files[-2:]))
    learner._trim(log)
    assert log.list_stored("decisions") == files[-2:]
