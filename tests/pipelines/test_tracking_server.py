"""With MLFLOW_TRACKING_URI set, versions go through a real tracking server and its artifact store."""

import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from branchwise import BranchwiseError, Decider
from branchwise.registry import Registry
from branchwise_serve.app import claimable_port
from toy_task import QUESTIONS


@pytest.fixture
def server(tmp_path):
    port = claimable_port(0)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True)
    try:
        for _ in range(300):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                assert process.poll() is None
                time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_version_registered_on_a_server_gives_the_same_answers(trained, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    registry = Registry()
    with registry.run("boxes") as run:
        version = registry.register(Path(trained["checkpoint"]), run, {})
    assert version.source.startswith("mlflow-artifacts:")
    registry.promote(version.uri)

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
