import math

import pytest
import torch

from branchwise.calibration import HIGHEST_TEMPERATURE, LOWEST_TEMPERATURE, fit_temperature
from branchwise.evaluation import Prediction, evaluate


@pytest.mark.parametrize("factor", [0.4, 1.0, 2.5])
def test_logits_scaled_by_a_factor_give_that_temperature(factor):
    torch.manual_seed(0)
    honest = [torch.randn(2 + number % 5) for number in range(50)]
    fitted = fit_temperature([row * factor for row in honest], [row.softmax(-1) for row in honest])
    assert fitted == pytest.approx(factor, rel=1e-4)


def test_the_temperature_is_bounded_and_stays_at_one_without_evidence():
    logits = [torch.tensor([1.0, 0.0])]
    assert fit_temperature(logits, [torch.tensor([1.0, 0.0])]) == pytest.approx(LOWEST_TEMPERATURE)
    assert fit_temperature(logits, [torch.tensor([0.0, 1.0])]) == pytest.approx(HIGHEST_TEMPERATURE)
    assert fit_temperature([torch.tensor([3.0])], [torch.tensor([1.0])]) == 1.0


def test_metrics_by_hand():
    def prediction(task, p_true, gold):
        logits = 2 * torch.tensor([1 - p_true, p_true]).log()
        return Prediction(task, "q", "noul", logits, torch.eye(2).double()[gold], gold, str(gold))

    rows = [prediction("a", 0.95, 1), prediction("a", 0.95, 0), prediction("b", 0.35, 0)]
    report = evaluate(rows, temperature=2.0)
    expected = {
        "accuracy": 2 / 3,
        "majority": 2 / 3,
        "nll": -(math.log(0.95) + math.log(0.05) + math.log(0.65)) / 3,
        "brier": 2 * (0.05**2 + 0.95**2 + 0.35**2) / 3,
        "ece": (2 * 0.45 + 0.35) / 3,
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert [(b["from"], b["count"]) for b in report["bins"]] == [(0.6, 1), (0.9, 2)]
    assert {task: metrics["accuracy"] for task, metrics in report["tasks"].items()} == {"a": 0.5, "b": 1.0}
