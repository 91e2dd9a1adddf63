"""The bag-of-words baseline learns what words tell, and never sees a case's own label."""

import random

import pytest

from answers import predicted
from branchwise.lifecycle.bag_of_words import answer_from_words


def share_right(training, predictions):
    answer_from_words([each.record for each in training], predictions)
    return sum(each.words_is_right for each in predictions) / len(predictions)


@pytest.mark.parametrize(
    "write",
    [
        lambda label, filler: f"{filler} {['refund', 'parcel', 'login'][label]}",
        lambda label, filler: f"请问{filler}{['退款', '包裹', '登录'][label]}怎么办",
        lambda label, filler: f"{filler} {'😀😡😴'[label]}",
        lambda label, filler: {"from": "abc"[label], "to": "abc"[filler % 3]},
    ],
    ids=["words", "no spaces", "emoji", "columns"],
)
def test_it_reads_any_script_and_objects(write):
    rng = random.Random(0)
    cases = [predicted("choice", [0, 0, 0], row % 3, write(row % 3, rng.randrange(30))) for row in range(90)]
    assert share_right(cases[:60], cases[60:]) == 1


def test_a_cross_validated_case_is_answered_without_its_fold():
    rng = random.Random(0)
    cases = [predicted("noul", [0, 0], rng.random() < 0.5, f"word{row}") for row in range(100)] * 2
    assert share_right(cases, cases) == 1
    for case in cases:
        case.is_cross_validated = True
    assert share_right(cases, cases) < 0.65


def test_empty_states_one_label_and_an_untrained_question_are_no_error():
    asked, untrained = predicted("noul", [0, 0], True, ""), predicted("score", [0, 0], 0)
    answer_from_words([asked.record], [asked, untrained])
    assert (asked.words_is_right, untrained.words_is_right) == (True, None)
