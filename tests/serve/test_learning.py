"""`serve URL --learn` from end to end: a takeover, a kill, a change of mind and a rollback."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from branchwise import Decider
from branchwise.contract.requests import Request
from branchwise.loading.resolve import fetch_model
from calling import alerts, call, endpoint, metric, status, wait_for
from commands import branchwise
from mock_teacher import mock_teacher
from toy_task import COLOURS, QUESTIONS, SIZES
from written import answer

FILLER = ["the", "a", "of", "and", "box"]


def draw_state(rng):
    words = [rng.choice(SIZES), rng.choice(COLOURS), rng.choice(["round", "square"])]
    return " ".join([*rng.choices(FILLER, k=5), *words])


def read_boxes(body, shift=0):
    *_, size, colour, shape = body["state"].split()
    truth = {
        "colour": (COLOURS.index(colour) + shift) % 3,
        "size": SIZES.index(size),
        "round": shape == "round",
    }
    answers = {}
    for name, question in Request.model_validate(body).questions.items():
        count = len(question.outcomes)
        answers[name] = answer(
            question, [0.9 if n == truth.get(name, 0) else 0.1 / (count - 1) for n in range(count)]
        )
    return 200, {"model": "big/7", "answers": answers, "usage": {"input_tokens": 1}}, {}


def ask(url, count, seed, questions=QUESTIONS):
    """Returns each question's answers. No request may fail."""
    rng = random.Random(seed)
    bodies = [{"model": "jev-1.14", "state": draw_state(rng), "questions": questions} for _ in range(count)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda body: call(url, body), bodies))
    assert {code for code, *_ in replies} == {200}
    return {name: [body["answers"][name] for _, body, _ in replies] for name in questions}


def share(answers):
    return sum("x_escalated" not in each for each in answers) / len(answers)


def learning(url):
    return status(url)["models"][0]["learning"]


def stages(url):
    return {each["id"]: each["stage"] for each in learning(url)["questions"]}


@pytest.fixture
def teacher():
    with mock_teacher() as server:
        server.reply = read_boxes
        yield server


def test_a_student_takes_over_gives_a_question_back_and_stays_rolled_back(teacher, backbone_of, tmp_path):
    flags = (teacher.url, "--learn", "--agreement", 0.9, "--student", backbone_of("bert"))
    name = f"{teacher.url.removeprefix('http://').replace(':', '-')}-student"
    with endpoint(tmp_path, *flags, status=-signal.SIGKILL) as (url, command):
        assert "states are logged in" in (tmp_path / "stderr").read_text()
        first = ask(url, 400, 0)
        assert {(each["x_model"], each["x_escalated"]) for each in first["size"]} == {("big/7", "untrained")}
        wait_for(lambda: learning(url)["state"] == "training")
        wait_for(
            lambda: any(
                "RayTrainWorker" in " ".join(each.cmdline())
                for each in command.children(True)
                if each.is_running()
            )
        )
        command.kill()

    with endpoint(tmp_path, *flags) as (url, command):
        wait_for(lambda: set(stages(url).values()) == {"student"} or alerts(url))
        assert not alerts(url)
        assert learning(url)["requests"] == 400
        wait_for(lambda: learning(url)["state"] == "watching")
        model = status(url)["models"][0]["model"]
        teacher.calls.clear()
        new = {"other": {"type": "noul", "instructions": "is it new"}}
        later = ask(url, 60, 1, QUESTIONS | new)
        assert share(later.pop("other")) == 0
        for name_of_question, answers in later.items():
            assert share(answers) > 0.5, name_of_question
            assert {each["x_model"] for each in answers if "x_escalated" not in each} == {model}
        assert sum(len(each.body["questions"]) == 1 for each in teacher.calls) > 20
        ask(url, 60, 2)
        wait_for(lambda: metric(url, "teacher_calls_saved_total") > 20)

        # Whoever loads the version gets the same pair.
        body = {"state": "the box large blue round", "questions": QUESTIONS | new}
        answers = Decider.load(f"models:/{model}").decide(body)["answers"]
        assert (answers["other"]["x_model"], answers["other"]["noul"]) == ("big/7", pytest.approx(0.1))
        assert fetch_model(f"models:/{model}").manifest.lineage.read

        teacher.reply = lambda body: (429, {}, {"retry-after": "7"})
        code, _, headers = call(url, body | {"model": "jev-latest"})
        assert (code, headers["retry-after"]) == (529, "7")

        teacher.reply = lambda body: read_boxes(body, shift=1)
        seeds = iter(range(10, 40))
        wait_for(lambda: ask(url, 100, next(seeds))["colour"][-1].get("x_escalated") == "withdrawn")
        after = ask(url, 300, 3)
        assert share(after["colour"]) == 0
        assert share(after["size"]) > 0.5
        wait_for(lambda: "takeover_withdrawn" in alerts(url))
        wait_for(lambda: stages(url)["colour"] == "student")
        rng = random.Random(4)
        truth = [COLOURS[(COLOURS.index(draw_state(rng).split()[-2]) + 1) % 3] for _ in range(60)]
        again = ask(url, 60, 4)["colour"]
        assert share(again) > 0.5
        assert sum(each["choice"] != right for each, right in zip(again, truth, strict=True)) <= 6

        branchwise("models", "rollback", name)
        wait_for(lambda: learning(url)["state"] == "paused" and stages(url)["colour"] == "withdrawn")
        # The earlier version learned what the teacher no longer says.
        assert share(ask(url, 400, 5)["colour"]) == 0
        wait_for(lambda: max(each["answers"] for each in learning(url)["questions"]) > 1300)
        assert learning(url)["state"] == "paused"
