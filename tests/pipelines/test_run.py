"""Real Ray Train, DeepSpeed and MLflow, on a tiny backbone."""

import json
from pathlib import Path

import pytest
import torch

from branchwise import InputError, assessment
from branchwise.datasets import read_manifest
from branchwise.evaluation import Prediction
from branchwise.registry import Registry
from branchwise_pipelines.recipe_file import load_recipe
from branchwise_pipelines.run import run_recipe
from toy_task import write_toy_recipe


def test_two_workers_learn_all_three_question_types(trained):
    assert set(trained["types"]) == {"choice", "score", "noul"}
    for metrics in trained["types"].values():
        assert metrics["accuracy"] > 0.9 > metrics["majority"]


def test_mlflow_holds_the_parameters_curves_and_metrics(trained, mlflow):
    run = mlflow.get_run(trained["run_id"])
    assert run.info.status == "FINISHED"
    assert (run.data.params["workers"], run.data.params["train.stages.1.objective"]) == ("2", "rlcd")
    assert run.data.metrics["test.accuracy"] == trained["accuracy"]
    (logged,), data = run.inputs.dataset_inputs, read_manifest(Path(trained["dataset"]))
    assert logged.dataset.digest == data.fingerprint
    assert json.loads(logged.dataset.profile)["counts"] == data.counts
    losses = mlflow.get_metric_history(trained["run_id"], "train.loss")
    assert [point.step for point in losses] == list(range(1, 131))
    assert losses[-1].value < losses[0].value / 4
    assert [point.step for point in mlflow.get_metric_history(trained["run_id"], "train.reward")][0] == 121  # noqa: RUF015


def test_the_registered_version_carries_its_temperature_and_reproduces_the_metrics(trained):
    result = assessment.evaluate(trained["model"], Path(trained["dataset"]))
    assert (
        result["temperature"]
        == Registry().resolve(trained["model"]).temperature
        == trained["temperature"]
        != 1
    )
    assert result["nll"] == pytest.approx(trained["nll"], abs=1e-5)


def test_recalibrating_makes_a_new_version_and_promotion_moves_the_alias(trained):
    registry = Registry()
    recalibrated = assessment.calibrate(trained["model"], Path(trained["dataset"]) / "validation")
    assert recalibrated["model"] != trained["model"]
    assert registry.resolve(trained["model"]).temperature == trained["temperature"]
    for uri in (recalibrated["model"], trained["model"]):
        registry.promote(uri, "staging")
        assert registry.resolve("models:/boxes@staging").uri == uri
    assert [version.uri for version in registry.versions() if "staging" in version.aliases] == [
        trained["model"]
    ]


def test_calibrating_on_training_data_is_refused(trained):
    with pytest.raises(InputError, match="trained on"):
        assessment.calibrate(trained["checkpoint"], Path(trained["dataset"]) / "train")


def test_doubtful_figures_come_with_a_warning(trained, caplog):
    assessment.evaluate(trained["checkpoint"], Path(trained["dataset"]) / "train")
    assert "the model trained on" in caplog.text
    assessment.warn_if_doubtful(
        assessment.fit([Prediction("t", "q", "noul", torch.eye(2)[0], torch.eye(2)[1], 1, "true")])
    )
    assert "only 1 questions" in caplog.text
    assert "stopped at its bound, 8.00" in caplog.text


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("models:/boxs/1", "Did you mean 'models:/boxes/"),
        ("models:/boxes/99", "has no models:/boxes/99"),
        ("models:/boxes@nobody", "no alias 'nobody'"),
        ("models:/boxes", "models:/NAME/VERSION"),
    ],
)
def test_an_unknown_version_is_a_clear_error(trained, uri, message):
    with pytest.raises(InputError, match=message):
        Registry().resolve(uri)


def test_too_few_rows_stop_the_run_before_training(cluster, backbone, tmp_path):
    with pytest.raises(InputError, match="split is empty"):
        run_recipe(load_recipe(write_toy_recipe(tmp_path, backbone, rows=1)))
