"""With nothing configured, a command stays on loopback, keeps quiet and leaves no process behind."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

from commands import COMMAND
from toy_task import write_toy_recipe


class Watched:
    """Finds the command's processes, orphans too, by a mark in their environment."""

    def __init__(self, folder, arguments):
        self.mark, self.addresses, self.names = uuid.uuid4().hex, set(), set()
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        # Without SPT_NOENV, Ray's process titles overwrite the environment that the kernel shows.
        env = os.environ | {"TEST_MARK": self.mark, "SPT_NOENV": "1", "BRANCHWISE_HOME": str(folder / "home")}
        with self.stdout.open("w") as out, self.stderr.open("w") as err:
            self.process = subprocess.Popen(
                [*COMMAND, *map(str, arguments)], stdout=out, stderr=err, env=env, start_new_session=True
            )

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get("TEST_MARK") == self.mark]

    def look(self):
        for process in self.processes():
            with suppress(psutil.Error):
                self.names |= {process.name(), *process.cmdline()[:1]}
                for connection in process.net_connections("tcp"):
                    if connection.status != psutil.CONN_CLOSE:
                        self.addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}

    def watch_until(self, text):
        deadline = time.monotonic() + 600
        while text not in self.stderr.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.stderr.read_text()
            self.look()
            time.sleep(1)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(120)


@contextmanager
def watched(folder, *arguments):
    command = Watched(folder, arguments)
    try:
        yield command
        assert command.processes() == []
        assert {"raylet", "gcs_server"} <= command.names
        assert command.addresses
        for address in command.addresses:
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
        for noise in ("Traceback", "WARNING", "INFO", "pid="):
            assert noise not in command.stderr.read_text() + command.stdout.read_text()
    finally:
        for process in command.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_the_demo_ends_serving_and_its_curl_line_works(tmp_path, backbone):
    with watched(tmp_path, "demo", "--port", 0, f"backbone={backbone}", "train.steps=4") as demo:
        demo.watch_until("Serving at")
        (curl,) = [line for line in demo.stdout.read_text().splitlines() if line.startswith("curl ")]
        answers = json.loads(subprocess.check_output(curl, shell=True))["answers"]
        assert [answer["type"] for answer in answers.values()] == ["choice", "score", "noul"]
        demo.look()
        assert any("ServeReplica" in name for name in demo.names)
        assert demo.press_ctrl_c() == 0
    for shown in ("synthetic", "step 4/4", "loss", "tokens/s", "left"):
        assert shown in demo.stderr.read_text()


@pytest.mark.slow
def test_sigterm_to_every_process_ends_an_endpoint_cleanly(tmp_path, backbone):
    with watched(tmp_path, "serve", f"base:{backbone}", "--port", 0) as serve:
        serve.watch_until("Serving at")
        os.killpg(serve.process.pid, signal.SIGTERM)
        assert serve.process.wait(120) == 0


@pytest.mark.slow
def test_ctrl_c_in_training(tmp_path, backbone):
    with watched(
        tmp_path, "train", write_toy_recipe(tmp_path, backbone), "train.stages.0.steps=100000"
    ) as train:
        train.watch_until("tokens/s")
        assert train.press_ctrl_c() == 130
    assert train.stderr.read_text().endswith("Interrupted.\n")


@pytest.mark.slow
def test_sigterm_in_scoring(tmp_path, backbone):
    recipe, out = write_toy_recipe(tmp_path, backbone, rows=200_000), tmp_path / "scores"
    arguments = [f"base:{backbone}", tmp_path / "boxes.csv", "--recipe", recipe, "--out", out]
    with watched(tmp_path, "score", *arguments) as score:
        score.watch_until("Scoring with")
        while not any(out.glob("*.parquet")):
            assert score.process.poll() is None
            score.look()
            time.sleep(0.5)
        score.process.terminate()
        assert score.process.wait(120) == 130
    assert score.stderr.read_text().endswith("Interrupted.\n")


ABANDONS_A_DATA_SET = """
import click, os, ray
from branchwise.cluster import session
from branchwise.errors import InputError
from branchwise_cli.main import branchwise, main
from branchwise_pipelines.cluster.ray_data import numbered

@branchwise.command()
def abandon():
    with session.connected():
        rows = iter(numbered(1000).iter_rows())
        next(rows)
        ray.init = lambda: os._exit(99)
        # Ray's native core writes like this, but only when a task happens to die at the wrong moment.
        ray.shutdown = lambda real=ray.shutdown: (os.write(2, b"A task was cut short."), real())
        raise {error}

main()
"""


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        ("KeyboardInterrupt", 130, "Interrupted."),
        pytest.param("InputError('A bad row.')", 2, "Error: A bad row.", marks=pytest.mark.slow),
        pytest.param("click.ClickException('A bad flag.')", 1, "Error: A bad flag.", marks=pytest.mark.slow),
    ],
)
def test_a_half_read_data_set_starts_no_second_ray_and_prints_nothing(tmp_path, error, status, message):
    ended = subprocess.run(
        [sys.executable, "-c", ABANDONS_A_DATA_SET.format(error=error), "abandon"],
        env=os.environ | {"BRANCHWISE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, ended.stderr.strip()) == (status, message)
