import csv
from pathlib import Path

import pytest

from answers import predicted, save_checkpoint, write_records
from branchwise import Decider, InputError
from branchwise.artifacts.checkpoint import NGRAMS
from branchwise.decision.guard import Guard
from branchwise.lifecycle import calibrate
from branchwise.lifecycle.costs import set_costs
from branchwise_pipelines.demo.tickets import write_tickets
from toy_task import QUESTIONS

BANKING = Path(__file__).parents[4] / "shared" / "data" / "banking77"
OTHER_SCRIPTS = [
    "Моя карта ещё не пришла, что мне делать?",
    "我的卡还没有到",
    "我的Visa card还没有到",
    "カードがまだ届きません",
    "카드가 아직 안 왔어요",
    "لم تصل بطاقتي بعد",
    "הכרטיס שלי עוד לא הגיע",
    "मेरा कार्ड अभी तक नहीं आया",
    "บัตรของฉันยังไม่มา",
    "Η κάρτα μου δεν ήρθε",  # noqa: RUF001
    "ჩემი ბარათი არ მოსულა",
    "ካርዴ አልደረሰም",
    "卡",
    {"subject of the message": "卡还没有到", "ticket number": 7},
]


def records(path, column):
    with path.open(encoding="utf-8", newline="") as file:
        return [predicted("noul", [0.0, 0], 0, row[column]).record for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    write_tickets(folder := tmp_path_factory.mktemp("tickets"))
    return Guard.fit(*(records(folder / f"{split}.csv", "ticket") for split in ("train", "calibration")))


def kinds(guard, state):
    return [warning.type for warning in guard.check([state]).get(0, [])]


@pytest.mark.parametrize("state", OTHER_SCRIPTS)
def test_an_unseen_script_is_flagged(guard, state):
    assert "script" in kinds(guard, state)


@pytest.mark.parametrize(
    "stray", ["🙂", "👩‍💻 ❤️", "café naïve", "€5 £5 ¥5 ₹5 ₽5", "5 µs", "№ 5™", "Łódź", "ツ"]
)
def test_a_stray_sign_is_no_alarm(guard, stray):
    assert kinds(guard, f"I was charged twice for my order {stray}") == []


def test_another_language_and_odd_lengths_are_flagged(guard):
    assert kinds(guard, "Nie otrzymałem jeszcze przesyłki, proszę o szybką odpowiedź w tej sprawie.") == [
        "novelty"
    ]
    assert kinds(guard, "I was charged twice. " * 100) == kinds(guard, "") == kinds(guard, []) == ["length"]
    assert kinds(guard, "1234 5678 9012 3456 🙂") == ["novelty"]


def test_emoji_alone_are_no_alarm_to_a_model_that_trained_on_them():
    guard = Guard.fit([predicted("noul", [0.0, 0], 0, state).record for state in ("🙂", "😡😡", "👍 🎉")], [])
    assert kinds(guard, "🙂") == kinds(guard, "🚀🚀") == []


def test_a_child_knows_what_its_parent_knew(guard):
    russian = [predicted("noul", [0.0, 0], 0, OTHER_SCRIPTS[0]).record] * 40
    child = Guard.fit(russian, [], guard)
    assert kinds(child, OTHER_SCRIPTS[0]) == kinds(child, "I was charged twice for my order") == []
    assert kinds(guard, OTHER_SCRIPTS[0]) == ["script"]


def test_stored_ngrams_keep_their_hashes():
    guard = Guard.fit([predicted("noul", [0.0, 0], 0, "Café!").record], [])
    assert guard.seen.nonzero()[0].tolist() == [132993, 2310074, 3707511]


@pytest.mark.skipif(not BANKING.is_dir(), reason="the public data sets are not beside the checkout")
def test_on_banking77_every_other_script_is_flagged_and_few_test_rows_are():
    known, test = records(BANKING / "train.csv", "text"), records(BANKING / "test.csv", "text")
    guard = Guard.fit([record for n, record in enumerate(known) if n % 16], known[::16])
    assert all("script" in kinds(guard, state) for state in OTHER_SCRIPTS)
    assert len(guard.check([record.state for record in test])) <= 0.01 * len(test)


def test_a_flagged_state_goes_to_review(backbone, tmp_path):
    folder, asked = save_checkpoint(tmp_path / "model", backbone), {"round": QUESTIONS["round"]}
    labelled = {"round": QUESTIONS["round"] | {"label": True}}
    data = write_records(tmp_path / "data.jsonl", [{"state": "a red box", "questions": labelled}] * 10)
    (tmp_path / "costs.yaml").write_text("costs: {round: {false_alarm: 0, miss: 1}}")
    calibrate.calibrate(str(folder), data)
    set_costs(str(folder), data, tmp_path / "costs.yaml")
    usual, strange = Decider.load(folder).decide_many(
        {"state": s, "questions": asked} for s in ("a red box", "红色的盒子")
    )
    assert (usual["answers"]["round"]["x_action"], "x_warnings" in usual) == ("true", False)
    assert (strange["answers"]["round"]["x_action"], strange["x_warnings"][0]["type"]) == ("review", "script")
    (folder / NGRAMS).unlink()
    with pytest.raises(InputError, match="damaged"):
        Decider.load(folder)
