"""A run's curves stay whole, however far the driver lags behind the workers."""

import time

import pytest

from branchwise.registry.versions import Registry
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import train_recipe
from branchwise_pipelines.train.driver.metrics_logger import MetricsLogger
from branchwise_pipelines.train.run_folder import RunFolder
from toy_task import write_toy_recipe


@pytest.mark.slow
def test_no_step_is_saved_as_done_before_its_metrics_are_kept(cluster, backbone, tmp_path, monkeypatch):
    add, saved_before = MetricsLogger.add, {}

    def add_late(metrics_logger, step, metrics):
        time.sleep(3)
        saved_before[step] = RunFolder.find(metrics_logger._run.id).progress().steps_run
        add(metrics_logger, step, metrics)

    monkeypatch.setattr(MetricsLogger, "add", add_late)
    settings = ["train.stages=[{steps: 3}]", "train.workers=1", "train.checkpoint_every=1"]
    train_recipe(load_recipe(write_toy_recipe(tmp_path, backbone), settings))
    assert saved_before == {1: 0, 2: 1, 3: 2}


def test_users_words_in_a_recipe_never_become_the_names_of_params(mlflow):
    costs = {"Refund?": {"error": 5}, "team": {"matrix": {"route": {"Billing & payments": 1}}}}
    with Registry().run("odd-names", None) as run:
        run.log_settings({"seed": 3, "costs": costs})
    assert mlflow.get_run(run.id).data.params == {"seed": "3"}
