"""Each question's own temperature, biases and bound, in evaluation and as callers get them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.contract.trained import TrainedQuestion
from branchwise.decision.decide import Tier, decide
from branchwise.decision.questions import KnownQuestions
from branchwise.decision.scaling import close_valleys
from branchwise.formats.manifest import Calibration, Manifest
from branchwise.quality.calibration import fit, is_partial
from branchwise.quality.predictions import Prediction, attribute
from tiny import random_model

TEAMS = ["billing", "shipping", "account", "technical"]
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TEAMS)},
    "many": {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(map(str, range(77)))},
    "level": {"type": "score", "instructions": "How bad?", "criteria": list("abcde")},
    "call": {"type": "noul", "instructions": "A call?"},
    "angry": {"type": "noul", "instructions": "Angry?"},
}
TRAINED = [TrainedQuestion.build(name, question) for name, question in QUESTIONS.items()]
WIDTHS = {known.id: len(known.question.outcomes) for known in TRAINED}


def predict(question, logits, gold=0, group=0):
    label = {"choice": list(question.get("criteria", "ny"))[gold], "score": gold, "noul": bool(gold)}
    record = Record(state="a state", questions={"q": question | {"label": label[question["type"]]}})
    return Prediction("", record, "q", torch.tensor(logits, dtype=torch.float64), group)


def draw(name, rows, factor=1.0, bias=0.0, seed=0, honest=None):
    """Labels follow honest logits, which the model then shifts and scales."""
    rng = np.random.default_rng(seed)
    honest = 2.5 * rng.standard_normal((rows, WIDTHS[name])) if honest is None else honest
    golds = (honest + rng.gumbel(size=honest.shape)).argmax(1).tolist()
    return [predict(QUESTIONS[name], factor * (honest[n] + bias), golds[n], n) for n in range(rows)]


def own(calibration, name):
    return next(each for each in calibration.by_question if each.asked.id == name)


@pytest.fixture(scope="module")
def manifest(backbone):
    spec = random_model(backbone).spec.model_copy(update={"questions": TRAINED})
    return Manifest(name="tiny", spec=spec, weights="none")


@pytest.fixture(scope="module")
def serve(manifest):
    def probabilities(calibration, question, logits):
        asked = KnownQuestions(manifest).prepare(Request(state="", questions={"q": question}).questions)
        logits = np.atleast_2d(logits)
        return decide(Tier("tiny", calibration, None), asked, logits, [""] * len(logits)).probabilities_NP

    return probabilities


@pytest.fixture(scope="module")
def biased():
    return fit(draw("team", 1500, 2, [1.5, 0, 0, -1.5]), TRAINED)


def test_two_questions_of_one_type_get_their_own_temperatures_and_few_labels_stay_near_the_shared_one():
    fitted = fit([*draw("call", 600, 0.5), *draw("angry", 600, 3, seed=1), *draw("team", 4, 3)], TRAINED)
    found = [own(fitted, name).temperature for name in ("call", "angry")]
    assert found == pytest.approx([0.5, 3], rel=0.2)
    assert own(fitted, "team").temperature == pytest.approx(fitted.temperature, rel=0.25)
    assert own(fitted, "level").temperature is None


def test_biases_undo_a_shift_and_the_answer_follows_them(biased, manifest):
    team = own(biased, "team")
    assert team.temperature == pytest.approx(2, rel=0.12)
    assert team.biases == pytest.approx([-3, 0, 0, 3], abs=0.5)
    prediction = predict(QUESTIONS["team"], [1.0, 0, 0, 0])
    assert prediction.answer == 0
    attribute([prediction], manifest.model_copy(update={"calibration": biased}))
    assert prediction.answer == 3
    assert replace(prediction, calibration=Calibration(temperature=1, questions=1)).answer == 0


def test_noise_seldom_earns_a_bias_nor_does_what_a_few_groups_share():
    fits = [fit(draw(name, 300, 1.5, seed=seed), TRAINED) for name in ("many", "call") for seed in range(5)]
    assert sum(bool(each.biases) for fitted in fits for each in fitted.by_question) <= 1
    copies = [replace(each) for each in draw("team", 40, seed=3) for _ in range(20)]
    assert not own(fit(copies, TRAINED), "team").biases


def test_a_scores_biases_keep_one_peak(serve):
    def peaked(centres):
        return -0.3 * np.square(np.arange(5) - centres[:, None])

    logits = peaked(np.random.default_rng(0).uniform(0, 4, 800))
    shift = np.array([2, 1, 3, -1, -2])  # the model overrates the middle level, and the low end
    fitted = fit(draw("level", 800, bias=shift, honest=logits - shift), TRAINED)
    assert own(fitted, "level").biases[0] < own(fitted, "level").biases[4]
    rises = np.diff(serve(fitted, QUESTIONS["level"], peaked(np.linspace(-1, 5, 200)))) > 0
    assert (np.diff(rises.astype(int)) <= 0).all()


@pytest.mark.parametrize("rows", [3, 300])
def test_a_score_has_no_valley_and_keeps_its_top_unless_its_labels_are_polarised(rows, serve):
    fitted = fit(draw("level", rows), TRAINED)
    unpooled = [each.model_copy(update={"is_unimodal": False}) for each in fitted.by_question]
    for levels in ("abcde", "ace"):
        question = QUESTIONS["level"] | {"criteria": list(levels)}
        logits = 3 * np.random.default_rng(rows).standard_normal((500, len(levels)))
        served = serve(fitted, question, logits)
        before = serve(fitted.model_copy(update={"by_question": unpooled}), question, logits)
        is_below_top = np.arange(len(levels) - 1) < served.argmax(1)[:, None]
        assert np.where(is_below_top, np.diff(served) >= 0, np.diff(served) <= 0).all()
        assert (served.argmax(1) == before.argmax(1)).all() and (served.max(1) == before.max(1)).all()
        assert served.sum(1) == pytest.approx(1, abs=1e-12) and (served != before).any()
    polarised = draw("level", 300, honest=np.tile([2.0, 0, 0, 0, 2], (300, 1)))
    assert not own(fit(polarised, TRAINED), "level").is_unimodal


def test_a_valley_is_shared_out_among_the_levels_beside_it():
    p = np.array([[0.3, 0.01, 0.69], [0.69, 0.01, 0.3], [0.1, 0.7, 0.2]])
    close_valleys(p)
    assert p == pytest.approx(np.array([[0.155, 0.155, 0.69], [0.69, 0.155, 0.155], [0.1, 0.7, 0.2]]))


def test_any_order_spelling_or_subset_of_the_menu_keeps_the_odds_in_evaluation_and_for_callers(biased, serve):
    logits = dict(zip([*TEAMS, "legal"], [3.0, 1, 0, -2, 0.5], strict=True))
    team = own(biased, "team")
    biases = dict(zip(TEAMS, team.biases, strict=True))
    for menu in (TEAMS, TEAMS[::-1], ["Technical", "billing"], ["legal", *TEAMS]):
        question = QUESTIONS["team"] | {"instructions": "which team", "criteria": dict.fromkeys(menu)}
        row = [logits[name.lower()] for name in menu]
        served = serve(biased, question, row)[0]
        expected = np.exp(np.add(row, [biases.get(name.lower(), 0) for name in menu]) / team.temperature)
        assert served == pytest.approx(expected / expected.sum(), abs=1e-3)
        assert np.exp(predict(question, row).log_probabilities(biased)) == pytest.approx(served, abs=1e-12)


def test_a_bias_is_learned_from_shuffled_menus():
    shuffled = []
    for each in draw("team", 600, bias=[2, 0, 0, 0]):
        order = np.random.default_rng(each.group).permutation(4).tolist()
        question = QUESTIONS["team"] | {"criteria": {TEAMS[n]: None for n in order}}
        shuffled.append(predict(question, each.logits.numpy()[order], order.index(each.gold), each.group))
    biases = own(fit(shuffled, TRAINED), "team").biases
    assert np.subtract(biases, biases[1]) == pytest.approx([-2, 0, 0, 0], abs=0.6)


def test_calibrating_some_questions_leaves_the_others_exactly_as_they_were(biased, serve):
    stored = Calibration(temperature=1.3, questions=500, finer={"choice/2": 2.0, "noul": 0.7})
    subset = QUESTIONS["team"] | {"criteria": dict.fromkeys(TEAMS[:2])}
    others = [(QUESTIONS["team"], [1.0, 2, 0, 0]), (subset, [1.0, 0]), (QUESTIONS["angry"], [0.0, 30])]
    for before in (stored, biased):
        after = fit(draw("call", 300, 5), TRAINED, before)
        after = Calibration.model_validate_json(after.model_dump_json())
        assert own(after, "call").temperature == pytest.approx(5, rel=0.3)
        assert is_partial(draw("call", 1), after)
        assert not is_partial([each for name in QUESTIONS for each in draw(name, 1)], after)
        assert after.profiles.items() >= before.profiles.items()
        for other in others:
            assert serve(after, *other).tolist() == serve(before, *other).tolist()


@pytest.mark.parametrize("rows", [1, 30, 300])
def test_few_rows_never_give_near_certainty_and_confidences_keep_their_order(rows, serve):
    fitted = fit([predict(QUESTIONS["call"], [0, 3.0], 1, n) for n in range(rows)], TRAINED)
    unknown = {"type": "noul", "instructions": "Anything else?"}
    for question in (QUESTIONS["call"], QUESTIONS["angry"], unknown):
        served = serve(fitted, question, np.linspace([0, -150], [0, 150], 601))
        assert 0.5 < served.max() <= (rows + 1) / (rows + 2)
        assert (np.diff(served[:, 1]) > 0).all()
        assert served.sum(1) == pytest.approx(1, abs=1e-12)


def test_a_question_that_was_seldom_asked_is_not_stored():
    rare = [
        predict({"type": "noul", "instructions": f"Is {n} my secret?"}, [0, 1.0], 1, n) for n in range(40)
    ]
    for predictions in (rare, rare[:1] * 5):
        assert "secret" not in fit(predictions).model_dump_json()


@pytest.mark.parametrize("seed", range(5))
def test_thirty_labels_place_the_levels_of_a_model_that_knows_only_their_order(serve, seed):
    rng = np.random.default_rng(seed)
    golds = rng.integers(5, size=330)
    levels = np.arange(5) - 2
    logits = 0.1 * np.outer(golds + 1 + 0.4 * rng.standard_normal(330), levels) + 2 * (levels == 0)
    assert (logits.argmax(1) == 2).all()
    question = QUESTIONS["level"]
    labelled = [predict(question, logits[row], int(golds[row]), row) for row in range(30)]
    calibration = fit(labelled, TRAINED)
    assert (serve(calibration, question, logits[30:]).argmax(1) == golds[30:]).mean() > 0.5
    reversed_scale = question | {"criteria": question["criteria"][::-1]}
    mirrored = serve(calibration, reversed_scale, logits[30:, ::-1].copy())[:, ::-1]
    assert mirrored == pytest.approx(serve(calibration, question, logits[30:]))
    # The places say nothing of another scale.
    shorter = question | {"criteria": list("abcd")}
    assert (serve(calibration, shorter, logits[30:, :4]).argmax(1) == 2).all()


def test_a_scale_that_the_model_reads_well_keeps_its_logits():
    assert not [seed for seed in range(10) if own(fit(draw("level", 100, seed=seed), TRAINED), "level").slope]
