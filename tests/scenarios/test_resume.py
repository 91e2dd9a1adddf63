"""The real command, stopped in the middle of a step and resumed."""

import json
import re
import signal
import subprocess
import time
from functools import cache

import psutil
import pytest

from branchwise_pipelines.train.run_folder import RunFolder
from commands import COMMAND, branchwise
from every_stage import STEPS, assert_same_weights, curve, write_recipe

SETTINGS = ("train.checkpoint_every=1", "--json")


@pytest.fixture(scope="module")
def whole_run_of(tmp_path_factory):
    @cache
    def whole_run(backbone):
        path = write_recipe(tmp_path_factory.mktemp("whole"), backbone)
        return json.loads(branchwise("train", path, *SETTINGS).stdout)

    return whole_run


@pytest.mark.parametrize(
    ("family", "stop"),
    [
        pytest.param("llama", signal.SIGINT, marks=pytest.mark.slow, id="ctrl-c"),
        pytest.param("llama", signal.SIGKILL, id="lost driver"),
        pytest.param("bert", signal.SIGKILL, marks=pytest.mark.slow, id="encoder"),
    ],
)
def test_a_stopped_run_resumes_to_the_same_weights_in_the_same_mlflow_run(
    backbone_of, tmp_path, whole_run_of, mlflow, home, family, stop
):
    backbone = backbone_of(family)
    whole = whole_run_of(backbone)
    path, log = write_recipe(tmp_path, backbone), tmp_path / "log"
    (tmp_path / "wait.order").touch()
    with (
        log.open("w") as errors,
        subprocess.Popen([*COMMAND, "train", path, *SETTINGS], stderr=errors) as driver,
    ):
        while not (tmp_path / "wait.obeyed").exists():
            assert driver.poll() is None, log.read_text()
            time.sleep(0.5)
        run_id, started = (
            re.search(r"Training run (\w+)", log.read_text())[1],
            psutil.Process(driver.pid).children(True),
        )
        try:
            assert "still going" in branchwise("train", path, "--resume", run_id, status=2).stderr
        finally:
            driver.send_signal(stop)
    _, alive = psutil.wait_procs(started, timeout=90)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    if stop == signal.SIGINT:
        assert (driver.returncode, mlflow.get_run(run_id).info.status) == (130, "KILLED")
        assert f"--resume {run_id}" in log.read_text()

    if stop == signal.SIGINT:
        saved = RunFolder.find(run_id).progress().saved_step
        state = max(home.glob(f"runs/{run_id}/states/{saved}/**/*.pt"))
        content = state.read_bytes()
        state.write_bytes(content[: len(content) // 2])
        assert f"{state} is damaged" in branchwise("train", path, "--resume", run_id, status=1).stderr
        state.write_bytes(content)

    done = branchwise("train", path, *SETTINGS, "--resume", run_id)
    resumed = json.loads(done.stdout)
    assert STEPS - 8 < int(re.search(r"step (\d+)/", done.stderr)[1]) < STEPS
    assert (resumed["run_id"], mlflow.get_run(run_id).info.status) == (run_id, "FINISHED")
    assert_same_weights(resumed["checkpoint"], whole["checkpoint"])
    assert curve(mlflow, resumed, "train.loss") == curve(mlflow, whole, "train.loss")
