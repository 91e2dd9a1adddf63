"""A batch's decisions are each request's alone, for the pins' models with their guards, costs and tiers."""

import pickle
import random

import numpy as np
import pandas
import pytest
from test_pinned_decisions import ASKED, COLOUR, TEXTS, flatten, root  # noqa: F401

from branchwise import Decider, Request
from branchwise.contract.records import Record
from branchwise.decision.guard import _fold, _hash_grams
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.resolve import fetch_model
from branchwise.quality.handling import Handled, handled_by_costs
from branchwise_serve.messages import ReplicaRequest

WORDS = [*" ".join(TEXTS).split(), "4111", "é", "ß", "箱", "😀", "-", "\n", "a\u0301", ""]
MODELS = ["causal", "encoder", "pair", "pair-without-costs", "larger-is-short"]


def random_texts(rng, count):
    return [
        rng.choice(TEXTS) if rng.random() < 0.4 else " ".join(rng.choices(WORDS, k=rng.choice([0, 1, 3, 40])))
        for _ in range(count)
    ]


def assert_alike(found, expected):
    for leaf, (path, kind, value) in zip(flatten(found), flatten(expected), strict=True):
        assert leaf == (path, kind, pytest.approx(value, abs=2e-5) if kind == "float" else value)


@pytest.mark.parametrize("model", MODELS)
def test_a_batch_is_answered_as_each_request_is_alone(root, model):  # noqa: F811
    rng = random.Random(model)
    decider = Decider.load(root / model, cache_mb=0)
    requests = [rng.choice(ASKED) | {"state": text} for text in random_texts(rng, 40)]
    assert_alike(decider.decide_many(requests), list(map(decider.decide, requests)))


@pytest.mark.parametrize("model", MODELS)
def test_a_frame_is_answered_as_each_row_is_alone(root, model, monkeypatch):  # noqa: F811
    monkeypatch.setattr("branchwise.scoring.frame._ROWS_AT_A_TIME", 7)
    decider = Decider.load(root / model, cache_mb=0)
    frame = pandas.DataFrame({"text": [*random_texts(random.Random(model), 16), None]})
    alone = pandas.concat(decider.decide_many(frame[row : row + 1]) for row in frame.index)
    pandas.testing.assert_frame_equal(decider.decide_many(frame), alone, atol=2e-5)


def test_the_guard_judges_a_state_alike_in_any_batch(root):  # noqa: F811
    guard = fetch_model(root / "causal").guard
    states = random_texts(random.Random(0), 300)
    alone = {row: found[0] for row, state in enumerate(states) if (found := guard.check([state]))}
    assert guard.check(states) == alone and 0 < len(alone) < len(states)


def test_the_guards_hashes_are_those_that_checkpoints_hold():
    for text in map(_fold, random_texts(random.Random(0), 50)):
        codes = list(map(ord, f" {text} "))
        expected = []
        for start in range(len(codes) - 3):
            value = 0
            for code in codes[start : start + 4]:
                value = (value + code) * 0x9E3779B97F4A7C15 % 2**64
            expected.append(value >> 42)
        assert np.array_equal(_hash_grams(text), expected)


def test_changing_a_request_or_a_response_changes_no_later_answer(root):  # noqa: F811
    decider = Decider.load(root / "plain")

    def ask():
        level = {"very": ["large"]}
        request = {"state": "box", "questions": {"q": {"type": "score", "criteria": ["small", level]}}}
        return level, decider.decide(request)["answers"]["q"]

    level, first = ask()
    level["very"].append("changed")
    first["legend"]["1"]["very"].append("changed")
    first["x_warnings"][0]["type"] = "changed"
    _, second = ask()
    assert (second["legend"]["1"], second["x_warnings"][0]["type"]) == (
        {"very": ["large"]},
        "untrained_question",
    )


@pytest.mark.parametrize("model", ["encoder", "pair"])
def test_evaluation_counts_the_actions_that_callers_get(root, model):  # noqa: F811
    texts = [text for text in random_texts(random.Random(1), 60) if text.strip()]
    asked = [{"state": text, "questions": {"colour": COLOUR | {"label": "red"}}} for text in texts]
    actions = [one["answers"]["colour"]["x_action"] for one in Decider.load(root / model).decide_many(asked)]
    resolved = fetch_model(root / model)
    predictions = LocalPredictor().predict(resolved, [("here", Record.model_validate(one)) for one in asked])
    acted_on = [action for action in actions if action != "review"]
    expected = Handled(len(texts), len(acted_on), len(acted_on) - acted_on.count("red"))
    assert handled_by_costs(predictions, resolved.tier, resolved.questions) == expected
    assert 0 < len(acted_on) < len(texts)


def test_questions_that_are_asked_by_id_do_not_cross_the_link():
    request = Request(state="a box", questions={"colour": COLOUR})
    by_id = pickle.dumps(ReplicaRequest("model", request, ["a box"], 10, x_ask=["colour"]))
    assert b"green" not in by_id and pickle.loads(by_id).request.x_ask == ["colour"]
    spelled = pickle.loads(pickle.dumps(ReplicaRequest("model", request, ["a box"], 10)))
    assert (spelled.request.questions, spelled.states) == (request.questions, ["a box"])
