"""Real Ray Train, DeepSpeed and MLflow, on a tiny backbone."""

import json
import re
from pathlib import Path

import pytest

from answers import evaluated
from branchwise import BranchwiseError, InputError
from branchwise.artifacts.dataset import Dataset
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle import calibrate, fit, predictor
from branchwise.lifecycle.records import load_records
from branchwise.loading.resolve import fetch_model
from branchwise.registry.versions import Registry
from branchwise.storage import checksums
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe, train_recipe
from branchwise_pipelines.score.predictor import RECORDS_A_BLOCK, RayPredictor
from branchwise_pipelines.train.run_folder import RunFolder
from tiny import largest_gap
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
    (logged,), data = run.inputs.dataset_inputs, Dataset.at(trained["dataset"]).manifest()
    assert logged.dataset.digest == data.fingerprint
    assert json.loads(logged.dataset.profile)["counts"] == data.counts
    losses = mlflow.get_metric_history(trained["run_id"], "train.loss")
    assert [point.step for point in losses] == list(range(1, 131))
    assert losses[-1].value < losses[0].value / 4
    assert [point.step for point in mlflow.get_metric_history(trained["run_id"], "train.reward")][0] == 121  # noqa: RUF015


def test_the_registered_version_carries_its_temperature_and_reproduces_the_metrics(trained):
    result = evaluated(trained["model"], Path(trained["dataset"]))
    assert (
        result["temperature"]
        == Registry().resolve(trained["model"]).temperature
        == trained["temperature"]
        != 1
    )
    assert result["nll"] == pytest.approx(trained["nll"], abs=1e-5)


def test_calibrating_on_training_data_is_refused(trained):
    with pytest.raises(InputError, match="trained on"):
        calibrate.calibrate(trained["checkpoint"], Path(trained["dataset"]) / "train")


def test_evaluating_on_training_data_comes_with_a_warning(trained, caplog):
    evaluated(trained["checkpoint"], Path(trained["dataset"]) / "train")
    assert "the model trained on" in caplog.text


def test_the_version_comes_with_its_report_its_costs_and_its_guard(trained, mlflow):
    assert {"report.html", "validation.jsonl"} <= {
        entry.path for entry in mlflow.list_artifacts(trained["run_id"])
    }
    assert "boxes/1 passes the gate" in Path(trained["report"]).read_text()
    assert list(trained["by_question"]) == ["colour", "size", "round"]
    assert re.fullmatch(
        r"boxes/1: trained from \S+, lora at lr 0.01, .*", mlflow.get_run(trained["run_id"]).info.run_name
    )
    copies = Path(trained["checkpoint"]), fetch_model(trained["model"]).checkpoint.folder
    for folder in copies:
        checksums.verify(folder, "a copy", Registry().resolve(trained["model"]).digest)
        assert {file.stat().st_nlink for file in folder.rglob("*.safetensors")} == {1}
    assert (trained["failed_rules"], trained["flagged"], trained["costs"][0]["threshold"]) == ([], 0, 0.1)
    assert trained["accuracy"] > trained["letter_logits"] + 0.3


def test_ray_data_gives_the_same_predictions_in_the_same_order(trained):
    model, records = (
        fetch_model(trained["model"]),
        load_records(Path(trained["dataset"]), "train") * 3,
    )
    here, there = (own.predict(model, records) for own in (predictor.LocalPredictor(), RayPredictor(2)))
    assert len(records) > 2 * RECORDS_A_BLOCK
    assert largest_gap([p.logits for p in here], [p.logits for p in there]) < 1e-5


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


def test_the_manifest_is_written_once_even_if_fitting_first_fails(cluster, backbone, tmp_path, monkeypatch):
    short = ["name=once", "train.steps=2", "train.workers=1"]
    recipe = load_recipe(write_toy_recipe(tmp_path, backbone), short)
    written = []
    write = Manifest.write
    monkeypatch.setattr(Manifest, "write", lambda self, folder: written.append(self) or write(self, folder))

    def fail(model, data):
        raise BranchwiseError("Out of luck.")

    with monkeypatch.context() as patch:
        patch.setattr(fit, "STEPS", (*fit.STEPS, fail))
        with pytest.raises(BranchwiseError, match="Out of luck") as failure:
            run_recipe(recipe, name="once")
    folder = RunFolder.find(re.search(r"add --resume (\w+)", str(failure.value))[1])
    weights = str(folder.weights(folder.progress().finished[-1]))
    assert fetch_model(weights).manifest.lineage.steps == 2

    result = run_recipe(recipe, name="once")
    assert run_recipe(recipe, name="once").checkpoint == result.checkpoint
    assert written == [Manifest.read(Path(result.checkpoint))]
    assert written[0].calibration and written[0].profile
    assert not Path(weights).exists()


def test_run_goes_on_from_what_train_left_in_a_store(cluster, bucket, backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(bucket))
    short = ["name=stored", "train.steps=2", "train.workers=1"]
    recipe = load_recipe(write_toy_recipe(tmp_path, backbone), short)
    trained = train_recipe(recipe)
    result = run_recipe(recipe, resume=trained.run_id)
    before, after = fetch_model(trained.checkpoint), fetch_model(result.checkpoint)
    assert (before.manifest.calibration, after.manifest.temperatures.temperature) == (
        None,
        result.temperature,
    )
    assert before.guard.profile.letters == after.guard.profile.letters
    direct = fetch_model(run_recipe(recipe).checkpoint)
    assert (direct.manifest.profile, direct.manifest.calibration) == (
        after.manifest.profile,
        after.manifest.calibration,
    )
