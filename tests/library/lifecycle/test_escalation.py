"""A small model paired with a larger one, whose answers are the right ones by definition."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

from answers import evaluated, save_checkpoint, save_encoder_checkpoint, write_records
from branchwise import Decider, InputError
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.costs import set_costs
from branchwise.lifecycle.escalate import set_escalation, stop_escalating
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import load_records
from branchwise.loading import large
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import has_int8
from tiny import numbers, render
from toy_task import QUESTIONS, boxes

COLOUR = {"colour": QUESTIONS["colour"]}
NEW = {"type": "noul", "instructions": "is the box large"}
REQUESTS = [{"state": state, "questions": COLOUR} for state in boxes(200)]


@pytest.fixture
def pair(backbone, backbone_of, tmp_path):
    larger = save_checkpoint(tmp_path / "larger", backbone, "larger", temperature=0.7)
    small = save_encoder_checkpoint(tmp_path / "small", backbone_of("bert"), "apart", "small")
    labels = [
        response["answers"]["colour"]["choice"] for response in Decider.load(larger).decide_many(REQUESTS)
    ]
    records = [
        request | {"questions": {"colour": QUESTIONS["colour"] | {"label": label}}}
        for request, label in zip(REQUESTS, labels, strict=True)
    ]
    return str(small), str(larger), write_records(tmp_path / "held-out.jsonl", records)


def escalating(pair, share=None, accuracy=None):
    small, larger, data = pair
    return set_escalation(small, data, larger, share, accuracy, is_dry_run=False)


def colours(model):
    return [response["answers"]["colour"] for response in Decider.load(model).decide_many(REQUESTS)]


def test_the_least_sure_share_gets_the_larger_ones_answers_and_each_names_who_gave_it(pair):
    small, larger, _ = pair
    own, theirs = colours(small), colours(larger)
    assert "x_model" not in own[0]
    assert escalating(pair, share=0.25).escalated.share == 0.25
    least_sure = sorted(range(200), key=lambda row: own[row]["confidence"])[:50]
    for row, answer in enumerate(colours(small)):
        expected = ("larger", "unsure", theirs[row]) if row in least_sure else ("small", None, own[row])
        assert (answer["x_model"], answer.get("x_escalated")) == expected[:2]
        assert numbers(answer) == pytest.approx(numbers(expected[2]), abs=1e-5)


def test_what_is_judged_is_what_is_served(pair):
    small, _, data = pair
    escalating(pair, share=0.4)
    model = fetch_model(small)
    predictions = LocalPredictor().predict(model, load_records(data, "test"))
    for prediction, answer in zip(predictions, colours(small), strict=True):
        judged = prediction.log_probabilities(model.manifest.temperatures)
        assert [math.exp(value) for value in judged] == pytest.approx(
            list(answer["probabilities"].values()), abs=1e-5
        )


def test_a_target_accuracy_is_promised_with_room_for_chance_and_only_from_new_rows(pair, caplog):
    small, _, data = pair
    alone = evaluated(small, data)["accuracy"]
    target = round(alone + (1 - alone) / 2, 2)
    result = escalating(pair, accuracy=target)
    promise = fetch_model(small).manifest.escalation.promise
    assert (promise.status, promise.cases) == ("proven", 200)
    assert result.accuracy == pytest.approx(1 - promise.failures / 200)
    assert (
        binom.cdf(promise.failures, 200, 1 - target)
        <= 0.05
        < binom.cdf(promise.failures + 2, 200, 1 - target)
    )

    calibrate(small, data)
    promise = fetch_model(small).manifest.escalation.promise
    assert promise.status == "proven" and 110 < promise.cases < 160

    escalating(pair, accuracy=0.999)
    assert fetch_model(small).manifest.escalation.promise.status == "unmet"
    assert "more labelled rows" in caplog.text


def test_calibrating_again_chooses_the_cut_again(pair):
    before = escalating(pair, share=0.3).escalated
    after = calibrate(pair[0], pair[2]).escalated
    assert after.below != before.below and after.share == 0.3


def test_an_untrained_question_goes_up_alone_and_costs_apply_to_whoever_answers(pair, tmp_path):
    small, larger, data = pair
    (tmp_path / "costs.yaml").write_text("costs: {colour: {error: 1}}")
    set_costs(small, data, tmp_path / "costs.yaml")
    escalating(pair, share=0.5)
    requests = [request | {"questions": COLOUR | {"new": NEW}} for request in REQUESTS[:20]]
    answers = [response["answers"] for response in Decider.load(small).decide_many(requests)]
    assert {each["colour"]["x_model"] for each in answers} == {"small", "larger"}
    for each, direct in zip(answers, Decider.load(larger).decide_many(requests), strict=True):
        assert each["colour"]["x_action"] == each["colour"]["choice"]
        assert each["new"]["x_escalated"] == "untrained"
        assert each["new"]["noul"] == pytest.approx(direct["answers"]["new"]["noul"], abs=1e-5)


@pytest.mark.parametrize("fate", ["gone", "replaced"])
def test_without_the_larger_model_the_small_one_answers_for_review_and_no_gate_judges_it(
    pair, backbone, fate
):
    small, larger, data = pair
    own = colours(small)
    escalating(pair, share=0.25)
    shutil.rmtree(larger)
    if fate == "replaced":
        save_checkpoint(Path(larger), backbone, "larger", seed=1)
    answers = colours(small)
    failed = [answer for answer in answers if "x_warnings" in answer]
    assert [answer["choice"] for answer in answers] == [answer["choice"] for answer in own]
    assert len(failed) == 50
    assert {(a["x_warnings"][0]["type"], a["x_action"], a["x_model"]) for a in failed} == {
        ("escalation_failed", "review", "small")
    }
    with pytest.raises(InputError, match="Name another with `branchwise models escalate"):
        evaluated(small, data)


def test_a_state_too_long_for_the_larger_model_fails_only_its_own_escalation(pair):
    small, larger, _ = pair
    manifest = Manifest.read(Path(larger))
    manifest.spec.limits.path_tokens = 100
    manifest.write(Path(larger))
    escalating(pair)
    short, long = Decider.load(small).decide_many(
        [{"state": "box " * count, "questions": {"new": NEW}} for count in (5, 200)]
    )
    assert short["answers"]["new"]["x_model"] == "larger"
    assert "the limit is 100" in long["answers"]["new"]["x_warnings"][-1]["message"]


def test_a_question_is_handed_up_only_once_and_escalating_can_be_stopped(pair):
    small, larger, data = pair
    own = colours(small)
    escalating(pair)
    with pytest.raises(InputError, match="escalated only once"):
        set_escalation(larger, data, small, None, None, is_dry_run=False)
    stop_escalating(small)
    assert colours(small) == own


def test_a_fault_of_the_larger_model_fails_only_the_requests_that_it_falls_on(pair):
    small = pair[0]
    escalating(pair)
    decider = Decider.load(small)
    engine = decider._loaded._larger.engine
    (faulty,) = render(engine.renderer, [{"state": REQUESTS[3]["state"], "questions": {"new": NEW}}])
    logits = engine.logits

    def faultily(batch):
        scores = logits(batch)
        for one, rows in zip(batch, scores, strict=True):
            if one.parts == faulty.parts:
                rows[0][:] = math.nan
        return scores

    engine.logits = faultily
    responses = decider.decide_many([request | {"questions": {"new": NEW}} for request in REQUESTS[:7]])
    answers = [response["answers"]["new"] for response in responses]
    assert [answer["x_model"] for answer in answers] == [*["larger"] * 3, "small", *["larger"] * 3]
    assert (answers[3]["x_warnings"][-1]["type"], answers[3]["x_action"]) == ("escalation_failed", "review")


@pytest.mark.skipif(not has_int8(), reason="int8 needs AVX2")
def test_the_larger_model_keeps_its_precision_whatever_a_replica_asks_for(pair):
    escalating(pair)
    small = fetch_model(pair[0])
    assert small.load_to_answer("int8").compute.is_int8
    assert not small.larger().load_to_answer("int8").compute.is_int8


@pytest.mark.skipif(not has_int8(), reason="int8 needs AVX2")
def test_the_larger_model_is_judged_and_runs_in_the_precision_that_it_was_given(pair):
    small, larger, data = pair
    escalating(pair, share=1)
    in_fp32 = fetch_model(small).larger()
    set_escalation(small, data, None, None, None, False, precision="int8")
    set_escalation(small, data, None, 1, None, False)
    calibrate(small, data)
    expected = [
        numbers(each["answers"]["colour"])
        for each in Decider.load(larger, precision="int8").decide_many(REQUESTS)
    ]
    escalated = [
        (numbers(answer), own)
        for answer, own in zip(colours(small), expected, strict=True)
        if "x_escalated" in answer
    ]
    assert len(escalated) > 190 and all(given == pytest.approx(own, abs=1e-5) for given, own in escalated)
    assert np.abs(np.subtract(expected, list(map(numbers, colours(larger))))).max() > 1e-3
    assert fetch_model(small).larger().serving_key != in_fp32.serving_key
    set_escalation(small, data, None, None, None, False, precision="auto")
    assert fetch_model(small).larger().compute("auto").is_fp32


@pytest.mark.skipif(not has_int8(), reason="int8 needs AVX2")
def test_a_large_model_shows_that_it_loads_and_names_a_faster_precision(pair, monkeypatch, caplog, capsys):
    small, larger, data = pair

    def load(model, **options):
        caplog.clear()
        capsys.readouterr()
        Decider.load(model, **options)
        return caplog.text, capsys.readouterr().err

    assert load(larger) == ("", "")
    monkeypatch.setattr(large, "LARGE_WEIGHTS", 1000)
    advice, progress = load(larger)
    assert "`--precision int8` to `serve` or `score`" in advice and "Loading larger" in progress
    assert "For other commands, `branchwise models optimize" in advice
    assert not load(larger, precision="fp32")[0]
    escalating(pair)
    assert "`models escalate --precision int8`" in load(small, precision="fp32")[0]
    set_escalation(small, data, None, None, None, False, precision="fp32")
    assert not load(small)[0]
