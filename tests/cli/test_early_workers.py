"""A command's workers start before its run does, and end quietly where the run has no use for them."""

import json
import os
import subprocess

import pytest

from commands import COMMAND
from toy_task import write_toy_recipe

pytestmark = pytest.mark.slow


def train(folder, backbone, *overrides):
    arguments = ["train", write_toy_recipe(folder, backbone), "train.workers=null", *overrides, "--json"]
    env = os.environ | {"BRANCHWISE_HOME": str(folder / "home")}
    return subprocess.run([*COMMAND, *arguments], env=env, capture_output=True, text=True, timeout=600)


def test_a_wrong_guess_at_their_number_is_put_right(tmp_path, backbone):
    done = train(tmp_path, backbone, "train.stages=[{steps: 2}]")
    assert f"with {min(2, len(os.sched_getaffinity(0)))} worker" in done.stderr
    assert json.loads(done.stdout)["steps"] == 2


def test_an_error_before_training_is_all_that_is_said(tmp_path):
    (tmp_path / "empty").mkdir()
    done = train(tmp_path, tmp_path / "empty")
    assert done.returncode == 2
    assert done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1
