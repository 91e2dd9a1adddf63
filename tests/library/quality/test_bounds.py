"""The promises' thresholds, on populations whose true rates are known."""

import numpy as np
import pytest
from mapie.risk_control import BinaryClassificationController
from scipy.stats import binom

from branchwise.contract.promises import Promise, apply_promises
from branchwise.quality import bounds
from branchwise.quality.bounds import bound_errors, bound_misses
from branchwise.quality.promises import (
    LabelledAnswers,
    fit_accuracy,
    fit_question,
    list_divisions,
    pick_one_of_each,
)

DRAWS = 60
ERROR = Promise(kind="error_rate", rate=0.05, confidence=0.8)
RECALL = Promise(kind="min_recall", answer="a", rate=0.9, confidence=0.8)
PRECISION = Promise(kind="min_precision", answer="b", rate=0.9, confidence=0.8)


def softmax(logits):
    p = np.exp(logits)
    return p / p.sum(1, keepdims=True)


def population(count=20_000, biases=(0, 0, 0), temperature=1.0, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(scale=3, size=(count, len(biases))) + biases
    gold = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    outcomes = list("abc"[: len(biases)])
    return LabelledAnswers(outcomes, softmax(logits / temperature), gold, rng.random(count) < 0.03)


def draw(answers, count, seed):
    rows = np.random.default_rng(seed).integers(len(answers.gold_N), size=count)
    return LabelledAnswers(answers.outcomes, *(values[rows] for values in answers[1:]))


def act(promises, answers):
    actions = apply_promises(promises, answers.outcomes, answers.p_NK)
    return np.where(answers.is_doubted_N, len(answers.outcomes), actions)


def is_broken(promise, actions, answers):
    is_wrong = (actions != answers.gold_N) & (actions < len(answers.outcomes))
    if promise.kind == "error_rate":
        cases = actions < len(answers.outcomes)
    else:
        cases = (answers.gold_N if promise.kind == "min_recall" else actions) == "abc".index(promise.answer)
    return is_wrong[cases].sum() > promise.allowed * cases.sum()


@pytest.mark.parametrize(
    ("targets", "temperature"),
    [([ERROR], 0.4), ([ERROR], 2.5), ([RECALL], 1), ([PRECISION], 1), ([ERROR, RECALL, PRECISION], 1)],
)
def test_promises_hold_together_and_are_mostly_met_however_the_model_is_calibrated(targets, temperature):
    everyone = population(temperature=temperature)
    broken = met = 0
    for seed in range(DRAWS):
        fitted = fit_question(targets, draw(everyone, 1000, seed))
        actions = act(fitted, everyone)
        broken += any(is_broken(promise, actions, everyone) for promise in fitted)
        met += (actions < 3).mean() > 0.3
    assert broken <= binom.ppf(0.99, DRAWS, 0.2) and met > 0.85 * DRAWS


def test_a_pairs_accuracy_holds():
    small, broken = population(), 0
    is_wrong = np.stack([small.p_NK.argmax(1) != small.gold_N, np.arange(20_000) % 20 == 0], 1)
    tops = np.stack([small.p_NK.max(1), np.full(20_000, 0.95)], 1)
    target = Promise(kind="accuracy", rate=0.9, confidence=0.8)
    for seed in range(DRAWS):
        rows = np.random.default_rng(seed).integers(20_000, size=600)
        fitted = fit_accuracy(target, list_divisions(tops[rows], is_wrong[rows], small.is_doubted_N[rows]))
        goes_up = small.is_doubted_N | (tops[:, 0] < fitted.threshold)
        broken += np.where(goes_up, is_wrong[:, 1], is_wrong[:, 0]).mean() > 0.1
        assert goes_up.mean() < 0.6
    assert 0 < broken <= binom.ppf(0.99, DRAWS, 0.2)


@pytest.mark.filterwarnings("ignore:Fixed sequence testing")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("risk", ["precision", "recall"])
def test_the_threshold_is_the_one_that_mapie_finds(risk, seed, monkeypatch):
    """An error rate is a precision too, whose label is that the answer was right."""
    monkeypatch.setattr(bounds, "_SHARE_OF_RISK", 0)  # its sequence has one start
    _, p, gold, _ = population(600, (0, 0), seed=seed)
    if risk == "precision":
        candidates = bound_errors(p[:, 1], gold == 0)
    else:
        candidates = bound_misses(p[gold == 1, 1], int(gold.sum()))
    # MAPIE gets its count of failures back from their rate, and rounding sometimes adds one.
    _, cases, failures, _ = candidates
    is_exact = np.ceil(cases * (1 - (cases - failures) / cases)) == failures
    candidates = bounds.Candidates(*(values[is_exact] for values in candidates))
    tested, _ = candidates.plan_tests(0.1, 0.05)
    controller = BinaryClassificationController(
        lambda rows: p[rows],
        risk,
        target_level=0.9,
        confidence_level=0.95,
        list_predict_params=candidates.thresholds_T[tested],
        fwer_method="fixed_sequence",
    )
    passed = controller.calibrate(np.arange(600), gold).valid_predict_params
    theirs = np.flatnonzero(np.isin(candidates.thresholds_T, passed)).max()
    ours = candidates.find_loosest(0.1, 0.05)
    assert tested[0] < theirs == ours < tested[-1]


@pytest.mark.parametrize(("rows", "more"), [(100, 49), (148, 1), (149, None)])
def test_with_no_mistakes_two_percent_takes_149_labels(rows, more):
    p = np.linspace(0.99, 0.999, rows)
    gold = np.arange(rows) % 2
    answers = LabelledAnswers(["a", "b"], np.where(np.eye(2)[gold], p[:, None], 1 - p[:, None]), gold, p < 0)
    (fitted,) = fit_question([Promise(kind="error_rate", rate=0.02)], answers)
    assert fitted.more_labels == (more and pytest.approx(more, abs=3))
    assert set(act([fitted], answers)) == ({2} if more else {0, 1})


def test_an_estimate_asks_for_the_rows_that_a_promise_needs_however_many_it_had():
    gold = np.arange(5000) % 2
    answers = LabelledAnswers(["a", "b"], np.where(np.eye(2)[gold], 0.999, 0.001), gold, gold < 0)
    (fitted,) = fit_question([Promise(kind="error_rate", rate=0.02)], answers, used=5000)
    assert (fitted.status, fitted.more_labels) == ("estimated", pytest.approx(152, abs=3))


def test_a_model_that_is_sure_and_wrong_is_promised_no_number_of_labels():
    answers = LabelledAnswers(
        ["a", "b"], np.tile([0.01, 0.99], (500, 1)), np.arange(500) % 2, np.zeros(500, bool)
    )
    (fitted,) = fit_question([ERROR], answers)
    assert (fitted.status, fitted.more_labels) == ("unmet", None) and "not good enough" in fitted.describe()


def test_an_error_rate_that_the_majority_nearly_meets_lets_no_more_of_a_rare_answer_through():
    everyone = population(biases=(0, -8))
    assert 0.02 < everyone.gold_N.mean() < 0.05
    target = Promise(kind="error_rate", rate=0.02)
    actions = act(fit_question([target], draw(everyone, 10_000, 0)), everyone)
    assert (actions[everyone.gold_N == 1] == 0).mean() <= 0.02 and (actions < 2).mean() > 0.5
    recall, _ = fit_question([target], draw(everyone, 300, 0))
    assert recall.status == "unmet" and "--min-recall QUESTION=b:" in recall.describe()


def test_a_group_counts_once():
    groups = [5, 5, 5, 7, 9, 9]
    assert [groups[row] for row in pick_one_of_each(groups)] == [5, 7, 9]
