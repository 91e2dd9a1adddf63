"""A student's thresholds and its audit keep their stated risks, and are of use where the student is good."""

import numpy as np
import pytest
from scipy.stats import binom

from branchwise.formats.takeover import LearnedQuestion, Takeover, TrafficCase
from branchwise.lifecycle.takeover import choose_threshold, judge_takeover
from branchwise.quality.martingale import USUAL_SHARE, WARY_SHARE, Audit
from branchwise.quality.takeover import allot_risk, bound_differences, bound_loss

DRAWS = 300
QUESTION = LearnedQuestion(id="q", key="k")


def test_the_risks_of_all_attempts_add_up_to_the_stated_one():
    assert 0.0499 < sum(allot_risk(0.95, attempt) for attempt in range(1, 10_000)) < 0.05


@pytest.mark.parametrize("bound", [bound_differences, bound_loss])
def test_a_threshold_seldom_lets_more_than_the_allowed_share_differ(bound):
    rng = np.random.default_rng(0)
    thresholds = []
    for _ in range(DRAWS):
        leads = rng.random(1500)
        reach = bound(leads, (rng.random(1500) < 0.3 * (1 - leads)).astype(int), 0.05, 0.05)
        thresholds.append(reach.min_lead)
    true_shares = 0.15 * (1 - np.array(thresholds)) ** 2
    assert (true_shares > 0.05).sum() <= binom.ppf(0.99, DRAWS, 0.05)
    assert true_shares.mean() > 0.02


def test_too_few_rows_prove_nothing_and_a_doubted_row_is_never_answered():
    assert bound_differences(np.ones(50), np.zeros(50, bool), 0.02, 0.05) is None
    leads = np.tile([0, 0.5], 500)
    assert bound_differences(leads, np.zeros(1000, bool), 0.02, 0.05).share == 0.5


def count_until_broken(rng, rates):
    audit = Audit()
    for differs in (rng.random(len(rates)) < rates).tolist():
        audit.add(differs)
        if differs and audit.is_broken(0.02, 0.95):
            return audit.checked
    return None


def test_an_audit_seldom_withdraws_a_promise_that_just_holds_and_soon_one_that_breaks_late():
    rng = np.random.default_rng(0)
    alarms = sum(bool(count_until_broken(rng, np.full(1000, 0.02))) for _ in range(100))
    assert alarms <= binom.ppf(0.99, 100, 0.05)
    late = [count_until_broken(rng, np.repeat([0.005, 0.2], [5000, 500])) for _ in range(10)]
    assert all(5000 < count < 5200 for count in late)


def test_after_a_difference_more_is_audited_for_a_while():
    audit, shares = Audit(), []
    for differs in [False, True, *[False] * 40]:
        audit.add(differs)
        shares.append(audit.choose_share(0.02))
    assert (shares[0], shares[1], shares[-1]) == (USUAL_SHARE, WARY_SHARE, USUAL_SHARE)


def judge(cases, answers):
    leads = np.resize(np.linspace(0.1, 1, 600), len(cases))
    takeover = Takeover(attempt=1, questions=[QUESTION])
    return choose_threshold(takeover, QUESTION, cases, np.array(answers, object), leads)


def test_outcomes_let_a_student_pass_a_teacher_that_is_often_wrong():
    teachers = ["b" if row % 4 == 0 else "a" for row in range(600)]
    agreed = [TrafficCase(key="k", state="", teacher=each) for each in teachers]
    assert judge(agreed, ["a"] * 600).share < 0.1
    labelled = [each.model_copy(update={"label": "a"}) for each in agreed]
    found = judge(agreed + labelled, ["a"] * 1200)
    assert (found.judged_by, found.share, found.gains, found.failures) == ("outcomes", 1, 150, 0)
    assert 0.27 < found.may_differ < 0.35
    assert "accuracy" in Takeover().describe(found)
    assert judge(agreed + labelled[:99], ["a"] * 699).judged_by == "teacher"


def test_outcomes_that_prove_no_more_leave_the_teacher_the_judge():
    cases = [TrafficCase(key="k", state="", teacher="a", label=label) for label in [None] * 600 + ["a"] * 600]
    assert judge(cases, ["a"] * 1200).judged_by == "teacher"


def test_agreement_is_never_called_accuracy():
    found = judge([TrafficCase(key="k", state="", teacher="a")] * 600, ["a"] * 600)
    assert found.share == 1
    assert "accura" not in Takeover().describe(found)


def test_a_student_must_answer_more_than_the_champion_unless_that_was_withdrawn():
    def taking(share, **more):
        return Takeover(questions=[QUESTION.model_copy(update={"min_lead": 0.5, "share": share, **more})])

    assert judge_takeover(taking(0.7), taking(0.6)).passed
    assert not judge_takeover(taking(0.5), taking(0.6)).passed
    assert judge_takeover(taking(0.5, breaches=1), taking(0.6)).passed
    assert judge_takeover(taking(0.5, labels=200), taking(0.6)).passed
    assert not judge_takeover(Takeover(questions=[QUESTION]), Takeover()).passed
