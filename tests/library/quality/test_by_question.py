"""Each question's own figures, and the sentence and the tables that a report makes of them."""

import math
import random

import pytest
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

from answers import predicted, save_checkpoint
from branchwise.contract.costs import ActionPolicy
from branchwise.formats.manifest import UNCALIBRATED
from branchwise.lifecycle.evaluate import build_evaluation
from branchwise.lifecycle.report.questions import QuestionSection
from branchwise.lifecycle.report.sentences import describe_handling
from branchwise.loading.resolve import fetch_model
from branchwise.quality import metrics
from branchwise.quality.handling import Handled


@pytest.fixture(scope="module")
def model(backbone, tmp_path_factory):
    return fetch_model(save_checkpoint(tmp_path_factory.mktemp("model"), backbone))


def nouls(count, yes, label, name="noul", **extras):
    predictions = [
        predicted("noul", [0, math.log(yes / (1 - yes))], label, f"{name} {yes} {label} {n}", **extras)
        for n in range(count)
    ]
    for prediction in predictions:
        prediction.record.questions = {name: prediction.question}
        prediction.question_id = name
    return predictions


def test_two_questions_of_one_type_are_told_apart_and_no_row_repeats(model):
    spam = [*nouls(99, 0.95, True, "spam"), *nouls(1, 0.95, False, "spam"), *nouls(45, 0.4, False, "spam")]
    result = build_evaluation(model, [*spam, *nouls(10, 0.3, False, "rude"), *nouls(10, 0.7, True, "rude")])
    assert [describe_handling(figures, False) for figures in result.by_question.values()] == [
        "It handles 69% by itself, 1 in 100 of those wrongly (at worst 1 in 18). "
        "That counts the 100 answers with a probability of 0.9 or more.",
        "It handles none of the 20 by itself: there is no answer with a probability of 0.9 or more.",
    ]
    assert [figures.accuracy for figures in result.by_question.values()] == pytest.approx([144 / 145, 1])
    assert result.breakdowns() == {}
    assert result.by_question["rude"].intervals["accuracy"] == pytest.approx([0.839, 1], abs=1e-3)


def test_with_costs_the_sentence_counts_the_actions_that_callers_get(model):
    predictions = [*nouls(6, 0.85, True), *nouls(2, 0.85, False), *nouls(8, 0.3, False)]
    question = {"type": "noul", "instructions": "Is it?"}
    policy = ActionPolicy(name="noul", question=question, costs={"error": 5, "review": 1})
    (figures,) = build_evaluation(model.with_manifest(policies=[policy]), predictions).by_question.values()
    assert describe_handling(figures, True) == (
        "It handles 50% by itself, 25% of those unlike the teacher (at worst 60%). "
        "That counts the 8 answers that its costs act on."
    )


def test_every_question_is_counted_once_whatever_its_task_or_rarity():
    rare = [each for number in range(60) for each in nouls(1, 0.7, True, f"q{number}")]
    rows = metrics.rows_by_question([*rare, *nouls(2, 0.7, True, task="a"), *nouls(3, 0.7, True, task="b")])
    assert sorted(row for own in rows.values() for row in own) == list(range(65))
    assert {name: len(own) for name, own in rows.items() if len(own) > 1} == {
        "a: noul": 2,
        "b: noul": 3,
        "(other questions)": 12,
    }


@pytest.mark.parametrize("seed", range(5))
def test_precision_recall_and_the_worst_case_are_those_of_other_libraries(seed):
    rng = random.Random(seed)
    predictions = [
        predicted("choice", [rng.gauss(0, 3) for _ in range(4)], rng.randrange(4), f"{n}") for n in range(90)
    ]
    section = QuestionSection.build(predictions, metrics.tabulate(predictions, UNCALIBRATED))
    pairs = [each.gold for each in predictions], [each.answer for each in predictions]
    precision, recall, _, _ = precision_recall_fscore_support(*pairs)
    assert [option.precision for option in section.options] == pytest.approx(precision)
    assert [option.recall for option in section.options] == pytest.approx(recall)
    assert section.thresholds[0] == Handled(
        90,
        90,
        sum(times for *_, times in section.confusions.items())
        - sum(option.right for option in section.options),
    )
    for handled in (*section.thresholds.values(), Handled(30, 30, 0)):
        interval = binomtest(handled.wrong, handled.acted_on).proportion_ci(method="wilson")
        assert handled.highest_error_rate == pytest.approx(interval.high, abs=1e-3)
