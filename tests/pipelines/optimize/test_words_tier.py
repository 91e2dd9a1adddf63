"""A words tier, from `models optimize` to callers. The clock makes the words cost nothing."""

import random
import shutil

import numpy as np
import pandas
import pytest

from answers import evaluated, save_checkpoint, write_records
from branchwise import Decider
from branchwise.artifacts.checkpoint import WORDS
from branchwise.contract.promises import Promises
from branchwise.errors import InputError, TokenLimitError
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.costs import set_costs
from branchwise.lifecycle.escalate import set_escalation
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import load_records
from branchwise.loading.resolve import fetch_model
from branchwise.quality.predictions import check_states
from branchwise_pipelines.optimize import search, trials
from branchwise_pipelines.optimize.words import NEVER, choose_threshold
from tiny import numbers
from toy_task import QUESTIONS
from worded import draw_records, set_thresholds, train_blend

NEW = draw_records(300, seed=1)
STATES = [record["state"] for record in NEW]
STRANGE = ["большая красная коробка", "quarterly revenue forecasts red small round", "", "red " * 400]


@pytest.fixture(scope="module", autouse=True)
def clock():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "records_a_second", lambda engine, records: 1)
        patch.setattr(trials, "time_words", lambda model, roles: 1e-3 * bool(model.words))
        patch.setattr(search, "time_words", trials.time_words)
        patch.setattr(search, "suited_precisions", lambda: ["fp32"])
        yield


@pytest.fixture(scope="module")
def run(backbone_of, tmp_path_factory):
    return train_blend(tmp_path_factory.mktemp("worded"), backbone_of("bert"))


@pytest.fixture(scope="module")
def optimised(run):
    return search.optimize(run.checkpoint, run.dataset, 0.5, (), 0)


@pytest.fixture(scope="module")
def strict(optimised, tmp_path_factory):
    return set_thresholds(shutil.copytree(optimised.model, tmp_path_factory.mktemp("strict") / "model"), 0.8)


@pytest.fixture(scope="module")
def decider(strict):
    return Decider.load(strict)


@pytest.fixture
def copy(strict, tmp_path):
    return str(shutil.copytree(strict, tmp_path / "copy"))


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "new.jsonl", NEW)


def by_words(answer):
    return answer["x_model"].endswith(":words")


def test_the_words_take_the_easy_states_within_the_loss(run, optimised, data):
    trial = optimised.trials[optimised.chosen]
    assert trial.words.keys() == QUESTIONS.keys() and 0.5 < trial.words_alone < 1
    responses = Decider.load(optimised.model).decide_many(STATES)
    unread = [response for response in responses if not response["usage"]["input_tokens"]]
    assert len(unread) / len(STATES) == pytest.approx(trial.words_alone, abs=0.12)
    assert all(by_words(answer) for response in unread for answer in response["answers"].values())
    assert evaluated(optimised.model, data)["accuracy"] >= evaluated(run.checkpoint, data)["accuracy"] - 0.015


def test_a_state_that_the_words_answer_is_never_tokenised(decider, monkeypatch):
    easy = [
        s for s, r in zip(STATES, decider.decide_many(STATES), strict=True) if not r["usage"]["input_tokens"]
    ]
    expected = decider.decide_many(easy)
    monkeypatch.setattr(decider._engine.renderer, "tokenizer", None)
    assert decider.decide_many(easy) == expected


def test_an_unfamiliar_state_goes_on_and_keeps_its_parents_warnings(run, decider):
    for own, parents in zip(
        decider.decide_many(STRANGE), Decider.load(run.checkpoint).decide_many(STRANGE), strict=True
    ):
        assert not any(map(by_words, own["answers"].values()))
        kinds = [[warning["type"] for warning in each.get("x_warnings", [])] for each in (own, parents)]
        assert set(kinds[0]) - {"off_topic"} == set(kinds[1]) - {"off_topic"}
    with pytest.raises(TokenLimitError):
        decider.decide("red small round " * 20_000)


@pytest.mark.parametrize("seed", range(3))
def test_an_answer_and_its_warnings_are_the_same_whatever_its_siblings(decider, seed):
    rng = random.Random(seed)
    subset = QUESTIONS["colour"] | {"criteria": {"red": None, "blue": None}}
    pool = QUESTIONS | {"subset": subset, "new": {"type": "noul", "instructions": "is it heavy"}}
    states = [*STATES[100 * seed : 100 * seed + 100], *STRANGE]
    whole = decider.decide_many({"state": state, "questions": pool} for state in states)
    requests = [
        {
            "state": state,
            "questions": {name: pool[name] for name in rng.sample(list(pool), rng.randint(1, 3))},
        }
        for state in states
    ]
    assert len({tuple(by_words(response["answers"][name]) for name in QUESTIONS) for response in whole}) > 3
    assert not any(by_words(response["answers"][name]) for response in whole for name in ("subset", "new"))
    for responses in (decider.decide_many(requests), map(decider.decide, requests)):
        for response, expected in zip(responses, whole, strict=True):
            assert response.get("x_warnings") == expected.get("x_warnings")
            for name, answer in response["answers"].items():
                other = expected["answers"][name]
                assert numbers(answer) == pytest.approx(numbers(other), abs=1e-5)
                assert [answer.get(key) for key in ("x_model", "x_warnings")] == [
                    other.get(key) for key in ("x_model", "x_warnings")
                ]


def test_a_menu_in_another_order_and_case_is_still_the_words(decider):
    shuffled = QUESTIONS["colour"] | {"criteria": dict.fromkeys(["Blue", "red", "GREEN"])}
    asked = {"own": QUESTIONS["colour"], "shuffled": shuffled}
    answers = [r["answers"] for r in decider.decide_many({"state": s, "questions": asked} for s in STATES)]
    assert any(by_words(each["shuffled"]) for each in answers)
    for each in answers:
        chances = {name.lower(): p for name, p in each["shuffled"]["probabilities"].items()}
        assert chances == pytest.approx(each["own"]["probabilities"], abs=1e-5)


def test_evaluation_and_a_dataframe_see_what_callers_get(strict, decider, data):
    model = fetch_model(strict)
    predictions = LocalPredictor().predict(model, load_records(data, "test"))
    responses = decider.decide_many(STATES)
    frame = decider.decide_many(pandas.DataFrame({"state": STATES, "x_ask": "all"}))
    assert frame["error"].isna().all()
    served = [(response, answer) for response in responses for answer in response["answers"].values()]
    assert any("x_warnings" in response for response in responses)
    for each, warnings, (response, answer) in zip(
        predictions, check_states(model.guard, predictions), served, strict=True
    ):
        p = np.exp(each.log_probabilities(model.manifest.temperatures))
        given = (
            [1 - answer["noul"], answer["noul"]]
            if "noul" in answer
            else list(answer["probabilities"].values())
        )
        assert (each.is_by_words, list(p)) == (by_words(answer), pytest.approx(given, abs=1e-4))
        assert [one.type for one in warnings] == [one["type"] for one in response.get("x_warnings", [])]
    frame = decider.decide_many(pandas.DataFrame({"text": STATES}))
    assert list(frame["colour.model"]) == [response["answers"]["colour"]["x_model"] for response in responses]


def test_training_rows_are_judged_by_words_that_had_not_seen_them(run, optimised):
    model, records = fetch_model(optimised.model), load_records(run.dataset, "train")
    fair, served = (
        predict(model, records)
        for predict in (LocalPredictor().predict_alone, LocalPredictor().predict_as_served)
    )
    pairs = [
        (one, other) for one, other in zip(fair, served, strict=True) if one.is_by_words and other.is_by_words
    ]
    assert pairs and not any(np.allclose(one.logits, other.logits, atol=1e-4) for one, other in pairs)
    shares = optimised.trials[optimised.chosen].words
    assert np.mean([each.is_by_words for each in fair]) == pytest.approx(
        np.mean(list(shares.values())), abs=0.01
    )


def test_calibrating_fits_both_tiers_and_moves_no_answer_between_them(copy, decider, data):
    before = fetch_model(copy).manifest
    calibrate(copy, data)
    after = fetch_model(copy).manifest
    assert after.words.calibration != before.words.calibration and after.calibration != before.calibration
    assert after.calibration.questions == len(NEW) * len(QUESTIONS) > after.words.calibration.questions
    states = [record["state"] for record in draw_records(100, seed=2)]
    assert [r["answers"]["size"]["x_model"] for r in Decider.load(copy).decide_many(states)] == [
        r["answers"]["size"]["x_model"] for r in decider.decide_many(states)
    ]


def test_a_promise_and_an_escalation_hold_for_the_words_answers_too(copy, data, backbone, tmp_path):
    set_costs(copy, data, None, promises=Promises(error_rate=0.1))
    assert {promise.status for _, promise in fetch_model(copy).manifest.promises} == {"proven"}
    answers = [response["answers"]["colour"] for response in Decider.load(copy).decide_many(STATES)]
    assert any(by_words(answer) and answer["x_action"] == answer["choice"] for answer in answers)
    set_escalation(copy, data, str(save_checkpoint(tmp_path / "larger", backbone)), 0.6, None, False)
    below = fetch_model(copy).manifest.escalation.below
    answers = [response["answers"]["colour"] for response in Decider.load(copy).decide_many(STATES)]
    assert any("x_escalated" in answer for answer in answers)
    assert all(max(answer["probabilities"].values()) >= below for answer in answers if by_words(answer))


def test_a_large_loss_gives_the_words_every_familiar_state_and_none_gives_no_tier(run, optimised):
    alone = search.optimize(optimised.model, run.dataset, 50, (), 0)
    assert [question.threshold for question in fetch_model(alone.model).manifest.words.questions] == [0, 0, 0]
    assert search.optimize(run.checkpoint, run.dataset, 0, (), 0).chosen is None


def test_a_causal_model_with_fixed_questions_gets_words_too(trained, tmp_path):
    rows = [record | {"state": f"{record['state']} box"} for record in draw_records(500, noise=0)]
    result = search.optimize(trained["checkpoint"], write_records(tmp_path / "a.jsonl", rows), 20, (2,), 0)
    responses = Decider.load(result.model).decide_many(record["state"] for record in rows)
    assert {by_words(response["answers"]["colour"]) for response in responses} == {True, False}
    assert fetch_model(result.model).trained_states() > fetch_model(trained["checkpoint"]).trained_states()


def test_the_file_holds_no_text_and_is_refused_when_damaged(copy):
    file = fetch_model(copy).checkpoint.folder / WORDS
    stored = file.read_bytes()
    assert b"green" not in stored
    file.write_bytes(stored[:-9])
    with pytest.raises(InputError, match=f"damaged .{WORDS}"):
        Decider.load(copy)


def draw_answers(rng, count, rare=0.5):
    """The backbone knows each row's chance, and the words know it with some noise."""
    odds = rng.normal(np.log(rare / (1 - rare)) * 2.5, 4, count)
    chances = 1 / (1 + np.exp(-odds))
    logits = np.c_[np.zeros(count), 0.7 * (odds + rng.normal(0, 2.5, count))]
    return (
        logits,
        np.ones(count, bool),
        np.c_[1 - chances, chances],
        (rng.random(count) < chances).astype(int),
    )


def answer_behind_words(answers, threshold):
    logits, _, backbone, _ = answers
    is_sure = 1 / (1 + np.exp(-abs(logits[:, 1]))) >= threshold
    return np.where(is_sure, logits.argmax(1), backbone.argmax(1)), is_sure


def test_a_chosen_threshold_seldom_loses_more_on_new_rows():
    rng = np.random.default_rng(0)
    new = draw_answers(rng, 100_000)
    results = [
        answer_behind_words(new, choose_threshold(*draw_answers(rng, 1000), 0.005)) for _ in range(100)
    ]
    losses = [np.mean(new[2].argmax(1) == new[3]) - np.mean(answers == new[3]) for answers, _ in results]
    assert np.mean(np.array(losses) > 0.005) <= 0.1
    assert np.mean([is_sure.mean() for _, is_sure in results]) > 0.3
    assert choose_threshold(*draw_answers(rng, 100), 0.005) == NEVER


def test_a_rare_answer_keeps_its_recall_where_accuracy_would_not_notice():
    rng = np.random.default_rng(0)
    logits, familiar, backbone, gold = answers = draw_answers(rng, 20_000, rare=0.01)
    logits[:, 1] = np.minimum(logits[:, 1] - 3, -0.1)  # the words never say yes
    given, is_sure = answer_behind_words(answers, choose_threshold(logits, familiar, backbone, gold, 0.005))
    assert gold.mean() < 0.007 and is_sure.mean() > 0.5
    assert given[gold == 1].mean() >= backbone.argmax(1)[gold == 1].mean() - 0.02 > 0.2
