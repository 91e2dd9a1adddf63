import random
from types import SimpleNamespace

import pytest

from branchwise import InputError, Request
from branchwise.contract.json import load_json
from branchwise.contract.records import Record
from branchwise.contract.schema import validated
from written import answer

NOUL = {"type": "noul", "instructions": "Lost?"}
CHOICE = {"type": "choice", "criteria": {"post": None, "pay": "Charges"}}
SCORE = {"type": "score", "criteria": ["low", "mid", "high"]}


def asking(question, **fields):
    return {"state": "s", "questions": {"q": question}} | fields


def answered(kind, probabilities):
    names = [f"option {number}" for number in range(len(probabilities))]
    question = {"type": kind, "criteria": dict.fromkeys(names) if kind == "choice" else names}
    return SimpleNamespace(**answer(validated(Request, asking(question)).questions["q"], probabilities))


def nested(depth):
    return [nested(depth - 1)] if depth else "core"


@pytest.mark.parametrize(
    ("probabilities", "choice", "confidence"),
    [([0.85, 0.1, 0.05], 0, 0.775), ([0.4, 0.6], 1, 0.2), ([0.25] * 4, 0, 0), ([1.0], 0, 1)],
)
def test_choice_formulas(probabilities, choice, confidence):
    result = answered("choice", probabilities)
    assert (result.choice, result.confidence) == (f"option {choice}", pytest.approx(confidence))


@pytest.mark.parametrize(
    ("probabilities", "score", "confidence"),
    [
        ([0.05, 0.25, 0.7], 1.65, 0.475),
        ([0, 0.1, 0.6, 0.3], 2.2, 0.6),
        ([0.1, 0.2, 0.4, 0.2, 0.1], 2.0, 1 / 3),
        ([0.5, 0, 0.5], 1.0, 0),
        ([1.0], 0, 1),
    ],
)
def test_score_formulas(probabilities, score, confidence):
    result = answered("score", probabilities)
    assert (result.score, result.confidence) == pytest.approx((score, confidence))


def test_confidence_stays_between_zero_and_one():
    rng = random.Random(0)
    for _ in range(300):
        weights = [rng.random() ** 8 for _ in range(rng.randint(1, 10))]
        for kind in ("choice", "score"):
            assert 0 <= answered(kind, [weight / sum(weights) for weight in weights]).confidence <= 1


def test_levels_and_names_come_back_exactly_as_sent():
    levels = ["low", {"label": "Now", "page": True, "by": None}, [1, 2.5]]
    score = validated(Request, asking({"type": "score", "criteria": levels})).questions["q"]
    assert answer(score, [0.2, 0.3, 0.5])["legend"] == dict(zip("012", levels, strict=True))
    names = [" é", "e\u0301", "E", ""]
    choice = validated(Request, asking({"type": "choice", "criteria": dict.fromkeys(names)})).questions["q"]
    assert list(answer(choice, [0.25] * 4)["probabilities"]) == names


@pytest.mark.parametrize(
    "document",
    [
        asking(NOUL, state=""),
        asking(NOUL, state={"a": None}, assets=None, unknown=1),
        asking(NOUL, state=nested(63)),
        asking({"type": "noul", "criteria": {"false": "Found", "true": None}, "unknown": 1}),
        asking({"type": "choice", "criteria": dict.fromkeys(map(str, range(255)))}),
        asking({"type": "score", "criteria": ["level"] * 10, "instructions": None}),
    ],
)
def test_valid_requests(document):
    assert validated(Request, document).state == document["state"]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "JSON object"),
        (asking(NOUL, state=None), "state"),
        (asking(NOUL, state=3), "state"),
        (asking(NOUL, state=nested(64)), "nested"),
        (asking(NOUL, state=[float("nan")]), "finite"),
        (asking(NOUL, state="\ud800"), "surrogate"),
        (asking(NOUL, state=[{1, 2}]), "not a JSON value"),
        (asking(NOUL, questions={}), "questions"),
        (asking(NOUL, questions={"": NOUL}), "questions"),
        (asking(NOUL, assets={}), "images"),
        (asking({"type": "box"}), "images"),
        (asking({"type": "rank"}), "questions.q"),
        (asking({"type": "noul", "criteria": {"true": None}}), "needs instructions"),
        (asking({"type": "choice", "criteria": {}}), "criteria"),
        (asking({"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}), "255"),
        (asking({"type": "score", "criteria": ["level"] * 11}), "10"),
        (asking({"type": "score", "criteria": ["low", None]}), "criteria.1"),
        (asking({"type": "score", "criteria": {"0": "low"}}), "criteria"),
    ],
)
def test_invalid_requests(document, message):
    with pytest.raises(InputError, match=message):
        validated(Request, document)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (asking(NOUL, questions={"": NOUL}), "questions: a key must not be empty"),
        (asking(NOUL, questions=[NOUL]), "questions: must be an object"),
        (asking(NOUL, model=3), "model: must be a string"),
        (asking("yes or no"), "questions.q: must be an object"),
        (asking({}), "questions.q: needs a 'type'"),
        (asking({"type": "rank"}), "questions.q: its 'type' must be one of 'choice', 'score', 'noul'"),
        (asking(NOUL | {"criteria": 3}), "questions.q.criteria: must be an object"),
        (asking(SCORE | {"criteria": []}), "questions.q.criteria: must not be empty"),
        (
            asking(SCORE | {"criteria": ["a"] * 11}),
            "questions.q.criteria: must have at most 10 items, not 11",
        ),
    ],
)
def test_a_fault_is_told_in_the_callers_terms_and_not_the_validators(document, message):
    with pytest.raises(InputError) as refused:
        validated(Request, document)
    assert str(refused.value) == message


@pytest.mark.parametrize("body", [b"{", b"\xff{}", b"[" * 100_000, b'{"a": 1, "a": 2}'])
def test_bodies_that_are_not_json(body):
    with pytest.raises(InputError):
        load_json(body)


@pytest.mark.parametrize(
    ("question", "distribution", "gold"),
    [
        (CHOICE | {"label": "pay"}, [0, 1], 1),
        (SCORE | {"label": 0}, [1, 0, 0], 0),
        (NOUL | {"label": False}, [1, 0], 0),
        (NOUL | {"label": False, "target": {"true": 0.6, "false": 0.4}}, [0.4, 0.6], 0),
        (SCORE | {"target": {"2": 3, "1": 1}}, [0, 0.25, 0.75], 2),
    ],
)
def test_labels_and_targets_survive_storage(question, distribution, gold):
    stored = Record.model_validate_json(validated(Record, asking(question)).as_json()).questions["q"]
    assert (stored.distribution(), stored.gold()) == (pytest.approx(distribution), gold)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (CHOICE, "needs a label"),
        (CHOICE | {"label": "posts"}, "Did you mean 'post'"),
        (SCORE | {"label": 3}, "not an answer"),
        (SCORE | {"label": True}, "a whole number"),
        (NOUL | {"label": "yes"}, "true or false"),
        (NOUL | {"target": {"yes": 1}}, "target key 'yes'"),
        (NOUL | {"target": {"true": 0}}, "positive"),
        (NOUL | {"target": {"true": 2, "false": -1}}, "greater than or equal"),
    ],
)
def test_invalid_labels(question, message):
    with pytest.raises(InputError, match=message):
        validated(Record, asking(question))


def test_the_state_hash_is_fixed_and_blind_to_case_and_spacing():
    hashes = {
        validated(Record, asking(NOUL | {"label": True}, state=s)).state_hash() for s in ("a b", " A\nb")
    }
    assert hashes == {-4956248061423126232}
