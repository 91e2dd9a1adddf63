"""The estimates against simulations in which the truth is known."""

from collections import Counter

import numpy as np
import pytest

from branchwise.formats.decision_log import LoggedAnswer
from branchwise.formats.manifest import AnswerProfile
from branchwise_pipelines.decision_log.outcomes import Case, KnownOutcome
from branchwise_pipelines.feedback import drift, live
from branchwise_pipelines.feedback.estimate import bounded_cost, unbiased
from logged import answered, decision
from toy_task import COLOURS, QUESTIONS

TRUTH = np.array([0.5, 0.3, 0.2])


@pytest.mark.parametrize("costs", [[1, 0, 1], [0, 4, 9], [-2, 0, 5]])
@pytest.mark.parametrize(
    "propensities", [{"red": 0.8, "green": 0.1, "blue": 0.1}, {"red": 0.9, "green": 0.1}, {"red": 1}]
)
def test_the_true_cost_lies_within_the_bounds_however_wrong_the_candidate_is(costs, propensities):
    """Over every action and truth, so it is the exact expectation."""
    costs, believed, mean = np.array(costs, float), np.array([0.05, 0.9, 0.05]), 0
    for action, propensity in propensities.items():
        answer = LoggedAnswer(**answered(QUESTIONS["colour"], TRUTH, action, propensities))
        for truth, chance in zip(COLOURS, TRUTH, strict=True):
            known = KnownOutcome(was_right=truth == action)
            mean += propensity * chance * np.array(bounded_cost(costs, believed, answer, known))
    if len(propensities) > 1:
        assert mean == pytest.approx([TRUTH @ costs] * 3)
    else:
        assert mean[1] < TRUTH @ costs < mean[2]
        assert mean[1:] == pytest.approx([0.5 * costs[0] + 0.5 * end(costs[1:]) for end in (min, max)])


def test_live_accuracy_is_unbiased_where_only_the_doubtful_are_explored():
    rng, cases = np.random.default_rng(0), []
    for number in range(3000):
        top, propensities = (0.4, {"red": 0.5, "green": 0.5}) if number % 2 else (1.0, {"red": 1.0})
        action = str(rng.choice(list(propensities)))
        own = decision(
            colour=answered(QUESTIONS["colour"], [top, *[(1 - top) / 2] * 2], action, propensities)
        )
        cases.append(Case(own, {"colour": KnownOutcome(was_right=action == "red" and rng.random() < top)}))
    (found,) = live.summarise((row._replace(model="gone") for row in live.observe(cases)), 1)
    low, high = found.intervals["accuracy"]
    assert 0.65 < low < 0.7 < high < 0.75
    assert found.ece < 0.03 and found.drift is None


@pytest.mark.parametrize(("answers", "usual", "count"), [(2, 30, 100), (4, 200, 50_000), (77, 500, 200)])
def test_steady_traffic_is_not_called_drift(answers, usual, count):
    rng = np.random.default_rng(0)
    for _ in range(25):
        shares = rng.dirichlet(np.ones(answers))
        assert not drift.has_drifted(rng.multinomial(usual, shares), rng.multinomial(count, shares))


def test_a_shift_must_be_real_and_large_enough_to_matter():
    assert drift.answers_have_drifted({"a": 100, "b": 100}, Counter(a=80, b=80, new=40))
    assert not drift.has_drifted([500_000, 500_000], [520_000, 480_000])
    assert not drift.has_drifted([5, 5], [9, 1])
    assert drift.share_has_risen(0.1, 300, 0.3, 200)
    assert not drift.share_has_risen(0.3, 300, 0.1, 200)


@pytest.mark.parametrize("labelled_if_right_and_if_wrong", [(0, 1), (0, 0.5), (0.5, 0.5), (1, 0)])
def test_the_estimate_holds_whichever_outcomes_get_a_label(labelled_if_right_and_if_wrong):
    rng, propensities, told = np.random.default_rng(0), {"red": 0.6, "green": 0.2, "blue": 0.2}, []
    answers = [LoggedAnswer(**answered(QUESTIONS["colour"], TRUTH, own, propensities)) for own in COLOURS]
    for action, truth in zip(
        rng.choice(3, 6000, p=[*propensities.values()]), rng.choice(3, 6000, p=TRUTH), strict=True
    ):
        is_labelled = rng.random() < labelled_if_right_and_if_wrong[int(action != truth)]
        told.append(
            (
                answers[action],
                KnownOutcome(COLOURS[truth])
                if is_labelled
                else KnownOutcome(was_right=bool(action == truth)),
            )
        )
    pairs = zip(told, unbiased(told), strict=True)
    costs = [
        bounded_cost(np.array([1.0, 0, 1]), np.array([0.1, 0.8, 0.1]), answer, own)[0]
        for (answer, _), own in pairs
    ]
    assert np.mean(costs) == pytest.approx(0.7, abs=0.04)


def test_drift_waits_for_late_outcomes_and_forgets_a_version_that_was_replaced(monkeypatch):
    usual = AnswerProfile(right=200, confidence=[0] * 7 + [200, 0, 0])
    monkeypatch.setattr(live, "_fetch_profiles", lambda model: ({"choice": usual}, 0))
    cases = [
        Case(decision(seconds=n), {"colour": KnownOutcome("blue")} if n < 100 else {}) for n in range(200)
    ]
    assert live.has_drifted(live.summarise(live.observe(cases), 2))
    cases.append(Case(decision(seconds=200, model="models:/boxes/2"), {}))
    assert not live.has_drifted(live.summarise(live.observe(cases), 2))
