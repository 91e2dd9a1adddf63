"""With MLFLOW_TRACKING_URI set, versions go through a real tracking server and its artifact store."""

import os
import signal
from pathlib import Path

import pytest

from aliases import point
from branchwise import BranchwiseError, Decider
from branchwise.registry.versions import Registry
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import train_recipe
from branchwise_serve.ports import claimable_port
from toy_task import QUESTIONS, write_toy_recipe


def test_a_version_registered_on_a_server_gives_the_same_answers(trained, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    registry = Registry()
    with registry.run("boxes") as run:
        version = registry.register(Path(trained["checkpoint"]), run, {})
    assert version.source.startswith("mlflow-artifacts:")
    point(version.uri)

    request = {"state": "a small red box", "questions": QUESTIONS}
    remote, local = (
        Decider.load(model).decide(request) for model in ("models:/boxes@champion", trained["checkpoint"])
    )
    assert remote["answers"] == local["answers"]


def test_a_server_that_is_down_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{claimable_port(0)}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(BranchwiseError, match="Check MLFLOW_TRACKING_URI"):
        Registry().versions()


@pytest.mark.slow
def test_training_outlives_a_hung_server_and_its_metrics_arrive_later(
    cluster, backbone, server, tmp_path, monkeypatch, caplog
):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    # A reward runs inside the first step, and so can hang the server just then.
    (tmp_path / "hang.py").write_text(
        f"import os\ndef reward(*_):\n    os.killpg({server.group}, {int(signal.SIGSTOP)})\n    return 0\n"
    )
    stages = (
        f"train.stages=[{{steps: 1, objective: reward, reward: '{tmp_path}/hang.py:reward'}}, {{steps: 9}}]"
    )
    recipe = load_recipe(write_toy_recipe(tmp_path, backbone), [stages, "train.workers=1"])
    result = train_recipe(recipe).dump()
    assert result["steps"] == 10
    assert "MLflow lacks some metrics" in caplog.text

    os.killpg(server.group, signal.SIGCONT)
    assert train_recipe(recipe, result["run_id"]).dump() == result
    client = MlflowClient(server.uri)
    assert [point.step for point in client.get_metric_history(result["run_id"], "train.loss")] == [
        *range(1, 11)
    ]
    assert client.get_run(result["run_id"]).info.status == "FINISHED"
