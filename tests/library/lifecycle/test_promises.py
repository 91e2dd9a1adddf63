"""Promises through the commands, on a model whose labels are drawn from its own probabilities."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from answers import save_encoder_checkpoint, write_records
from branchwise import Decider, InputError
from branchwise.contract.promises import Promises
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.costs import set_costs
from branchwise.lifecycle.escalate import set_escalation, stop_escalating
from branchwise.loading.resolve import fetch_model
from branchwise_cli.commands.quality import thresholds
from toy_task import QUESTIONS, boxes

STATES = boxes(300)
RECALL = Promises(min_recall={"round": {"no": 0.8}})


def answers(model):
    requests = [{"state": state, "questions": {"round": QUESTIONS["round"]}} for state in STATES]
    return [response["answers"]["round"] for response in Decider.load(model).decide_many(requests)]


@pytest.fixture
def model(backbone_of, tmp_path):
    return str(save_encoder_checkpoint(tmp_path / "small", backbone_of("bert"), "apart"))


@pytest.fixture
def labels(model):
    """Whether each state's answer is no, which is never the model's top answer."""
    scores = np.argsort(np.argsort([-answer["noul"] for answer in answers(model)])) / len(STATES)
    return np.random.default_rng(0).random(len(STATES)) < scores**2


@pytest.fixture
def write(labels, tmp_path):
    def write(name="held-out", group=lambda row: None):
        records = [
            {
                "state": state,
                "group": group(row),
                "questions": {"round": QUESTIONS["round"] | {"label": not label}},
            }
            for row, (state, label) in enumerate(zip(STATES, labels.tolist(), strict=True))
        ]
        return write_records(tmp_path / f"{name}.jsonl", records)

    return write


def stored(model):
    ((_, promise),) = fetch_model(model).manifest.promises
    return promise


def count_missed(model, labels):
    return sum(
        answer["x_action"] == "true" for answer, label in zip(answers(model), labels, strict=True) if label
    )


def test_callers_get_the_actions_that_a_recall_was_proven_on(model, labels, write):
    done = CliRunner().invoke(thresholds, [model, str(write()), "--min-recall", "round=false:0.8", "--json"])
    (promise,) = json.loads(done.stdout)["promises"]
    assert (promise["status"], promise["cases"]) == ("proven", labels.sum())
    assert 0 < count_missed(model, labels) == promise["failures"] < 0.2 * labels.sum()
    assert promise["flagged"] == np.mean([answer["x_action"] != "true" for answer in answers(model)]) < 1


def test_a_second_promise_joins_the_first_and_costs_replace_both(model, write, tmp_path):
    set_costs(model, write(), None, promises=RECALL)
    alone = stored(model)
    set_costs(model, write(), None, promises=Promises(min_precision={"round": {False: 0.5}}))
    (_, recall), (_, precision) = fetch_model(model).manifest.promises
    assert recall.failures < alone.failures and precision.status == "proven"
    (costs := tmp_path / "costs.yaml").write_text("costs: {round: {error: 1}}")
    set_costs(model, write(), costs)
    assert not fetch_model(model).manifest.promises


def test_too_few_groups_store_nothing_and_say_how_many_more(model, write):
    with pytest.raises(InputError, match=r"about \d+ more labelled rows"):
        set_costs(model, write(group=lambda row: row % 20), None, promises=RECALL)
    assert not fetch_model(model).manifest.policies


def test_an_error_rate_that_one_answer_nearly_meets_is_refused_with_the_flag(model, labels, write):
    labels[30:] = False
    with pytest.raises(InputError, match=r"--min-recall QUESTION=false:0\.9\. Nothing is stored"):
        set_costs(model, write(), None, promises=Promises(error_rate=0.05))
    assert not fetch_model(model).manifest.policies


@pytest.mark.parametrize(
    ("given", "error"),
    [({"rund": {"true": 0.9}}, "no question 'rund'"), ({"round": {"si": 0.9}}, "'si' is not an")],
)
def test_a_misspelt_target_is_refused(model, write, given, error):
    with pytest.raises(InputError, match=error):
        set_costs(model, write(), None, promises=Promises(min_recall=given))


def test_rows_that_calibrated_it_prove_nothing_until_calibration_sets_them_aside(
    model, labels, write, caplog
):
    calibrate(model, write())
    printed = CliRunner().invoke(thresholds, [model, str(write()), "--min-recall", "round=no:0.8"]).stdout
    assert stored(model).status == "estimated" and "It has not proven a recall of 80%" in caplog.text
    assert printed.count("only an estimate") == 1 and "only an estimate" not in caplog.text
    assert "costs of" not in printed
    evaluation = calibrate(model, write())
    assert stored(model).status == "proven" and 70 < evaluation.questions < 130
    assert 0.5 < stored(model).cases / labels.sum() < 0.8


def test_each_change_fits_it_again_or_withdraws_it(model, write, backbone_of, tmp_path):
    set_costs(model, write(), None, promises=RECALL)
    alone = stored(model)
    larger = save_encoder_checkpoint(tmp_path / "larger", backbone_of("bert"), "apart", "larger")
    set_escalation(model, write(), str(larger), 0.2, None, is_dry_run=False)
    assert stored(model).status == "proven" and stored(model).cases < alone.cases
    copy = str(shutil.copytree(model, tmp_path / "copy"))
    stop_escalating(model)
    stop_escalating(copy, write())
    assert stored(model).status == "estimated" and stored(copy) == alone
