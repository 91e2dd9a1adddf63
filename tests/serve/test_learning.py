"""`serve URL --learn` from end to end: a takeover, a kill, a change of mind and a rollback."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from answers import save_encoder_checkpoint
from branchwise import Decider
from branchwise.contract.answers import find_top
from branchwise.contract.requests import Request
from branchwise.lifecycle.versions import import_model
from branchwise.loading.resolve import fetch_model
from branchwise.registry.aliases import Aliases
from branchwise.registry.versions import Registry
from branchwise.storage.home import exclusively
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


@pytest.mark.slow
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
            own = [each["x_model"] for each in answers if "x_escalated" not in each]
            assert set(own) <= {model, f"{model}:words"}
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


def test_a_registered_teacher_is_relieved_though_a_promotion_is_killed(home, backbone_of, tmp_path):
    encoder = backbone_of("bert")
    import_model(str(save_encoder_checkpoint(tmp_path / "wise", encoder, "apart", "wise")))
    Aliases(Registry(), "wise").promote("champion", 1, None, "It is the teacher.")
    flags = ("models:/wise@champion", "--learn", "--agreement", 0.9, "--student", encoder)
    states = [draw_state(random.Random(seed)) for seed in range(700)]
    requests = [{"state": state, "questions": QUESTIONS} for state in states]
    teachers = [each["answers"] for each in Decider.load("models:/wise/1").decide_many(requests)]

    def ask_by_id(url, start, end):
        body = {"model": "wise", "states": states[start:end], "x_ask": list(QUESTIONS)}
        code, reply, _ = call(url, body, "/v1/systemone/batch")
        assert code == 200, reply
        return [each["answers"] for each in reply["results"]]

    with (
        endpoint(tmp_path, *flags, status=-signal.SIGKILL) as (url, command),
        exclusively(home / "aliases.lock"),
    ):
        for own, theirs in zip(ask_by_id(url, 0, 500), teachers, strict=False):
            assert own["round"]["noul"] == pytest.approx(theirs["round"]["noul"], abs=1e-4)
        wait_for(lambda: (home / "reports" / "wise-student-2.html").exists() or alerts(url))
        assert not alerts(url)
        (task,) = (each for each in command.children(True) if "ray::_work" in each.cmdline()[:1])
        assert task.nice() > command.nice()
        command.kill()
        wait_for(lambda: not task.is_running() or task.status() == "zombie", 30)

    with endpoint(tmp_path, *flags) as (url, _):
        wait_for(lambda: "student" in stages(url).values() or alerts(url))
        assert status(url)["models"][0]["model"] == "wise-student/2"
        pairs = [
            (own[name], theirs[name])
            for own, theirs in zip(ask_by_id(url, 500, 700), teachers[500:], strict=True)
            for name in QUESTIONS
        ]
        assert share([own for own, _ in pairs]) > 0.3
        assert sum(find_top(own)[0] != find_top(theirs)[0] for own, theirs in pairs) <= 0.1 * len(pairs)
    assert "Serve its teacher with --learn" in branchwise("serve", "models:/wise-student/2", status=2).stderr
