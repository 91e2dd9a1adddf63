"""The gate's rules for each question, on seeded logits whose truth is known."""

import numpy as np
import pytest

from answers import predicted, save_checkpoint
from branchwise.contract.costs import ActionPolicy
from branchwise.formats.manifest import Escalation
from branchwise.lifecycle.evaluate import build_evaluation
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.question_rules import judge_questions
from branchwise.lifecycle.report.sentences import describe_baselines, describe_handling
from branchwise.lifecycle.rules import Judgement, standalone_rules
from branchwise.loading.resolve import fetch_model
from branchwise.quality.skill import bound_calibration_error

LIMITS = load_policy().per_question


@pytest.fixture(scope="module")
def model(backbone, tmp_path_factory):
    saved = fetch_model(save_checkpoint(tmp_path_factory.mktemp("model"), backbone))
    return saved.with_manifest(calibration=None)


def judged(model, predictions, limits=LIMITS):
    result = Judgement(model, predictions, {}, [])
    judge_questions(result, predictions, limits)
    return result


def refusals(model, predictions, limits=LIMITS):
    rules = judged(model, predictions, limits).rules
    return {rule.name.removeprefix("per_question."): rule.detail for rule in rules if not rule.passed}


def choices(count, seed, spread=3.0, sharpening=1.0, is_blind=False):
    """Returns answers whose labels are drawn from their own probabilities, before the sharpening."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, spread, (count, 4))
    labels = (logits * (not is_blind) + rng.gumbel(size=logits.shape)).argmax(1)
    return [predicted("choice", sharpening * logits[row], labels[row], f"{row}") for row in range(count)]


def detector(count, positives, separation, seed=0):
    """Returns a calibrated detector's answers. A separation of 1.4 is an AUROC of 0.84."""
    labels = np.arange(count) < positives
    signals = np.random.default_rng(seed).normal(separation * labels)
    logits = separation * signals - separation**2 / 2 + np.log(positives / (count - positives))
    return [predicted("noul", [0, logits[row]], labels[row], f"{row}") for row in range(count)]


def with_costs(model, **costs):
    question = {"type": "noul", "instructions": "Is it?"}
    return model.with_manifest(policies=[ActionPolicy(name="noul", question=question, costs=costs)])


def sentence(model, predictions):
    (figures,) = build_evaluation(model, predictions).by_question.values()
    return describe_handling(figures, False)


@pytest.mark.parametrize("count", [30, 60])
def test_a_good_model_passes_on_few_rows(model, count):
    assert sum(bool(refusals(model, choices(count, seed))) for seed in range(20)) <= 1


def test_a_model_that_knows_nothing_is_refused_however_modest_it_is(model):
    for seed in range(10):
        assert "skill of 'choice'" in refusals(model, choices(100, seed, spread=0.1, is_blind=True))


def test_the_frequencies_alone_are_no_skill_and_get_no_advice_on_thresholds(model):
    refused = refusals(model, [predicted("noul", [0, -2.2], row < 20, f"{row}") for row in range(200)])
    assert refused.keys() == {"skill of 'noul'", "recall of 'noul'"}
    assert "--min-recall" not in refused["recall of 'noul'"]


def test_one_overconfident_question_is_refused_beside_a_good_one(model):
    predictions = [*choices(200, 0, spread=1.5, sharpening=2.5), *detector(400, 200, 3)]
    assert refusals(model, predictions).keys() == {"ece of 'choice'"}
    assert not refusals(model, predictions, LIMITS.model_copy(update={"ece": None}))


@pytest.mark.parametrize(("count", "group_size"), [(30, 1), (300, 1), (3000, 1), (300, 10)])
def test_an_error_at_the_limit_is_seldom_called_clearly_over_it(count, group_size):
    rng = np.random.default_rng(0)
    alarms = 0
    for _ in range(600):
        tops = rng.uniform(0.4, 1, count // group_size)
        columns = tops, rng.random(len(tops)) < tops - 0.05, np.arange(len(tops))
        table = np.rec.fromarrays(columns, names="top,chance_right,group").repeat(group_size)
        alarms += bound_calibration_error(table, LIMITS.standard_errors)[1] > 0.05
    assert alarms <= 30


def test_a_detector_that_always_says_no_is_told_the_mend_and_passes_once_it_acts(model):
    predictions = detector(1000, 30, 1.4)
    ((name, detail),) = refusals(model, predictions).items()
    assert name == "recall of 'noul'"
    assert f"`branchwise thresholds {model.uri} --min-recall noul=true:0.8`" in detail
    assert (
        sentence(model, predictions) == "It nearly always answers 'no', and finds 0 of the 30 cases of 'yes'."
    )
    assert not refusals(with_costs(model, miss=30, false_alarm=1), predictions)
    assert not refusals(with_costs(model, miss=700, false_alarm=1), predictions)  # it flags nine in ten
    assert not refusals(with_costs(model, miss=30, false_alarm=30, review=1), predictions)


@pytest.mark.parametrize("costs", [{"error": 1e6, "review": 1}, {"miss": 1e6, "false_alarm": 1}])
def test_reviewing_or_flagging_everything_finds_nothing(model, costs):
    assert "recall of 'noul'" in refusals(with_costs(model, **costs), detector(300, 15, 1.0))


def test_a_detector_that_finds_its_positives_is_not_refused_for_a_little_accuracy(model):
    cases = [(0.1, True)] * 10 + [(0.1, False)] * 11 + [(-4.5, True)] * 5 + [(-4.5, False)] * 474
    predictions = [predicted("noul", [0, yes], label, f"{row}") for row, (yes, label) in enumerate(cases)]
    result = build_evaluation(model, predictions)
    assert result.accuracy < result.majority
    assert not refusals(model, predictions)
    policy = load_policy().model_copy(update={"calibrated": False, "checks": []})
    checks = {name: {} for name in ("needle", "option_order", "menu_subset", "irrelevant_option")}
    assert all(rule.passed for rule in standalone_rules(model.manifest, predictions, checks, policy))
    assert "and finds 10 of the 15 cases of 'yes'." in describe_handling(result.by_question["noul"], False)


def test_three_positives_prove_nothing_even_if_all_are_found(model):
    predictions = detector(213, 3, 8)
    assert refusals(model, predictions).keys() == {"other_cases of 'noul'"}
    assert sentence(model, predictions).startswith(
        "It finds 3 of the 3 cases of 'yes', and nearly every case"
    )
    assert (
        sentence(model, predictions[3:]) == "Every case is 'no', so whether it finds 'yes' was not measured."
    )


def test_copies_within_a_group_are_no_more_evidence(model):
    predictions = choices(100, 0)
    for row, prediction in enumerate(predictions):
        prediction.group = row % 3
    assert "skill of 'choice'" in refusals(
        model, predictions, LIMITS.model_copy(update={"other_cases": None})
    )


@pytest.mark.parametrize(("harmed", "is_refused"), [(2, False), (12, True)])
def test_a_pair_is_refused_only_if_it_is_clearly_worse(model, harmed, is_refused):
    predictions = choices(100, 0)
    for prediction in [each for each in predictions if each.answer != each.gold][:harmed]:
        prediction.own_answer = prediction.gold
    pair = model.with_manifest(escalation=Escalation(to="larger", created=None))
    assert ("escalation_loss of 'choice'" in refusals(pair, predictions)) == is_refused


@pytest.mark.parametrize("is_blind", [False, True])
def test_a_student_passes_on_its_teachers_answers_only_with_skill(model, is_blind):
    predictions = choices(100, 0, spread=0.1 if is_blind else 3, is_blind=is_blind)
    for prediction in predictions:
        prediction.question.taught_by = "big"
    (rule,) = (rule for rule in judged(model, predictions).rules if "skill" in rule.name)
    assert rule.passed != is_blind and "agreement with the teacher" in rule.detail


def test_a_question_with_a_few_cases_is_named_as_not_judged(model):
    result = judged(model, [*choices(60, 0), *detector(4, 2, 1)])
    assert result.verdict.passed and result.notes == [
        "These questions have too few cases to be judged: 'noul'."
    ]


@pytest.mark.parametrize(
    ("won", "lost", "expected"),
    [
        (0, 12, "A bag of words beats it, with 92.0% against 80.0%."),
        (2, 4, "A bag of words beats it, with 82.0% against 80.0%, though that gap is within noise."),
        (4, 2, "Its lead over a bag of words, 80.0% against 78.0%, is within noise."),
        (12, 0, ""),
    ],
)
def test_a_baseline_that_wins_or_nearly_does_is_named(model, won, lost, expected):
    predictions = [predicted("noul", [row % 2 == (row < 20), 0.5], row % 2, f"{row}") for row in range(100)]
    for row, prediction in enumerate(predictions):
        prediction.words_is_right = row < lost or row >= 20 + won
    assert describe_baselines(build_evaluation(model, predictions).by_question["noul"]) == expected
