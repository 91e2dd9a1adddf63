import numpy as np
import pytest

from answers import predicted
from branchwise.contract.costs import ActionPolicy
from branchwise.formats.manifest import UNCALIBRATED
from branchwise.quality.thresholds import choose_thresholds


def calibrated(count, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(scale=4, size=(count, 3))
    return [predicted("choice", row, int((row + rng.gumbel(size=3)).argmax())) for row in rows]


@pytest.mark.parametrize("rate", [0.02, 0.1])
def test_the_actions_hold_the_error_rate_on_new_records(rate):
    (cut,) = choose_thresholds(rate, calibrated(2000, seed=0), UNCALIBRATED)
    assert 0 < cut.wrong <= rate * cut.automated
    new = calibrated(4000, seed=1)
    policy = ActionPolicy(name="q", question=new[0].question, costs=cut.costs)
    actions = [policy.actions[policy.choose(p.logits.softmax(-1).numpy()[None])[0]] for p in new]
    wrong = [action != p.question.label for action, p in zip(actions, new, strict=True) if action != "review"]
    assert np.mean(wrong) == pytest.approx(rate, rel=0.3)


def test_a_model_that_is_sure_and_wrong_gets_no_threshold(caplog):
    (cut,) = choose_thresholds(0.05, [predicted("noul", [0.0, 9.0], n % 2) for n in range(50)], UNCALIBRATED)
    assert (cut.automated, cut.costs.review) == (0, 0) and "all go to review" in caplog.text
