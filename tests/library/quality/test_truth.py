"""Real labels and a teacher's answers are never counted together."""

import pytest
import torch

from aliases import point
from answers import evaluated, predicted, save_checkpoint, write_records
from branchwise.formats.manifest import UNCALIBRATED
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.promote import Gate
from branchwise.quality import calibration, metrics


def taught(records, shift=0):
    """Returns them with each label as a teacher's target, moved along the menu by `shift`."""
    changed = []
    for record in records:
        question = dict(record["questions"]["q"])
        menu = list(question["criteria"])
        answer = menu[menu.index(question.pop("label")) - shift]
        changed.append(
            record | {"questions": {"q": question | {"target": {answer: 1.0}, "taught_by": "big"}}}
        )
    return changed


def test_an_evaluation_keeps_a_wrong_teacher_out_of_its_accuracy(shelf, backbone, tmp_path):
    records = shelf.label_records(0, 50)
    data = write_records(tmp_path / "mixed.jsonl", [*records[:10], *taught(records[10:], shift=1)])
    figures = evaluated(save_checkpoint(tmp_path / "model", backbone), data)
    assert (figures["accuracy"], figures["questions"]) == (1, 10)
    assert figures["taught"] == {"teachers": ["big"], "questions": 40, "agreement": 0}


@pytest.mark.parametrize(("real", "is_agreement"), [(29, True), (30, False)])
def test_enough_real_labels_alone_fit_the_temperature(real, is_agreement):
    predictions = [predicted("noul", [0.0, 1.0], number % 4, f"state {number}") for number in range(100)]
    for prediction in predictions[real:]:
        prediction.question.taught_by = "big"
    fitted = calibration.fit(predictions)
    assert (fitted.is_agreement, fitted.questions) == (is_agreement, 100 - real if is_agreement else real)


def test_a_student_is_compared_on_the_champions_real_labels_and_not_on_its_own_teacher(shelf):
    point(shelf.add(shelf.label_records(0, 60), seed=0))
    student = shelf.add(taught(shelf.label_records(1, 120)[60:]), seed=1)
    verdict = Gate(load_policy()).promote(student, is_dry_run=True)
    (rule,) = (rule for rule in verdict.rules if rule.name == "overall.accuracy")
    assert verdict.agreement_with == ["big"]
    assert (
        not rule.passed
        and "the champion's 1.000 on 60 questions" in rule.detail
        and "agreement" not in rule.detail
    )


def test_a_student_that_matches_a_hesitant_teacher_has_no_calibration_error():
    chances = torch.tensor([0.4, 0.6])
    prediction = predicted("noul", chances.log(), 1, target=chances)
    prediction.question.taught_by = "big"
    figures = metrics.measure([prediction], UNCALIBRATED)
    assert (figures["accuracy"], figures["ece"]) == (1, pytest.approx(0, abs=1e-6))
