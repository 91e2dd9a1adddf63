"""The real command under load, with its registry on a server. Each scenario takes minutes."""

import os
import re
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException

import psutil
import pytest

from aliases import point
from answers import save_checkpoint
from branchwise.formats.decision_log import DecisionLog, read_lines
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from calling import (
    REQUEST,
    a_replica,
    alerts,
    answered_by,
    call,
    endpoint,
    jevcompat,
    lost_roles,
    sdk_traffic,
    status,
    wait_for,
)

pytestmark = pytest.mark.slow


def replicas(url):
    return status(url)["models"][0]["replicas"]


def test_replicas_go_from_1_to_3_and_back_and_to_zero(backbone, tmp_path):
    scaling = [
        "--min-replicas",
        0,
        "--max-replicas",
        3,
        "--target-tokens",
        1000,
        "--upscale-seconds",
        1,
        "--downscale-seconds",
        8,
    ]
    with endpoint(
        tmp_path,
        save_checkpoint(tmp_path / "model", backbone),
        *scaling,
        "--queue-tokens",
        10**5,
        "--queue-seconds",
        60,
    ) as (url, _):
        assert re.search(r"32/32.*13/13", jevcompat(url, tmp_path, has_keys=False), re.DOTALL)
        stop, used = threading.Event(), set()

        def load():
            while not stop.is_set():
                code, _, headers = call(url, REQUEST | {"state": f"{uuid.uuid4()} {'red box ' * 700}"})
                assert code == 200
                used.add(headers["x-branchwise-replica"])

        # The queue may hold a call for longer than the SDK waits by default.
        with sdk_traffic(url, "tiny", retries=False, threads=1, pause=0.2, timeout=120):
            assert replicas(url) == 1
            with ThreadPoolExecutor(6) as pool:
                senders = [pool.submit(load) for _ in range(6)]
                try:
                    wait_for(lambda: replicas(url) == len(used) == 3)
                finally:
                    stop.set()
            assert [sender.result() for sender in senders] == [None] * 6
            assert (
                len(
                    {
                        call(url, REQUEST | {"state": "one state"})[2]["x-branchwise-replica"]
                        for _ in range(12)
                    }
                )
                == 1
            )
            wait_for(lambda: replicas(url) == 1)
        wait_for(lambda: replicas(url) == 0 and call(url, path="/ready")[0] == 200)
        assert call(url, REQUEST)[0] == 200
        assert status(url)["lost_processes"] == []


def test_no_call_fails_while_the_registry_is_down_or_a_replica_is_killed(
    backbone, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    first, second = (
        import_version(Registry(), save_checkpoint(tmp_path / str(n), backbone, seed=n)).uri for n in range(2)
    )
    point(first)
    with endpoint(tmp_path, "models:/tiny@champion", "--min-replicas", 2) as (url, command):
        with sdk_traffic(url, "tiny", retries=False) as replies:
            point(second)
            answered_by(replies, "tiny/2")
            os.killpg(server.group, signal.SIGSTOP)
            wait_for(lambda: alerts(url) == {"registry_down"})
            answered_by(replies, "tiny/2")
        with sdk_traffic(url, "tiny", retries=True, threads=4, pause=0) as replies:
            a_replica(command, "model-0").kill()
            wait_for(lambda: replicas(url) == 1)
            wait_for(lambda: replicas(url) == 2)
            answered_by(replies, "tiny/2")
        a_replica(command, "ingress").kill()

        def is_back():
            with suppress(Exception):
                return call(url, REQUEST)[1]["model"]

        assert wait_for(is_back) == "tiny/2"
        os.killpg(server.group, signal.SIGCONT)
        point(first)
        wait_for(lambda: status(url)["models"][0]["model"] == "tiny/1" and not alerts(url))
    assert "tiny@champion is tiny/2." in (tmp_path / "stderr").read_text()


# Every process that it is given to breaks or hangs its passes once a file has its number as a name.
FAULTS = """
import os, pathlib, sys, threading, time

def obey():
    order = pathlib.Path(__file__).with_name(str(os.getpid()))
    while not order.exists():
        time.sleep(0.2)

    def faulty_pass(*unused):
        if order.read_text() == "hang":
            time.sleep(3600)
        raise sys.modules["torch"].AcceleratorError("CUDA error: uncorrectable ECC error encountered")

    sys.modules["branchwise.model.tree.engine.engine"].TreeEngine._pass = faulty_pass
    if model_thread := sys.modules.get("branchwise_serve.replica.model_thread"):
        model_thread.HUNG_SECONDS, model_thread.HUNG_FACTOR = 2, 0

threading.Thread(target=obey, daemon=True).start()
"""


@pytest.mark.parametrize(("fault", "count"), [("fail", 2), ("hang", 2), ("fail", 1)])
def test_a_broken_replica_is_replaced_and_no_call_fails(backbone, tmp_path, monkeypatch, fault, count):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    scaling = ["--min-replicas", count, "--max-replicas", count]
    with endpoint(tmp_path, save_checkpoint(tmp_path / "model", backbone), *scaling) as (url, command):
        broken = a_replica(command, "model-0")
        with sdk_traffic(
            url, "tiny", retries=False, threads=4, pause=0, state="box " * 1200, timeout=200
        ) as replies:
            (tmp_path / "order").write_text(fault)
            (tmp_path / "order").rename(tmp_path / str(broken.pid))
            wait_for(lambda: not broken.is_running(), 120)
            wait_for(lambda: replicas(url) == count)
            wait_for(lambda: lost_roles(url) == ["replica"])
            answered_by(replies, "tiny")


def test_killed_right_after_acknowledging_outcomes_it_has_lost_none(backbone, tmp_path):
    arguments = save_checkpoint(tmp_path / "model", backbone), "--decisions", tmp_path / "log"
    acknowledged = []

    def logged(kind):
        log = DecisionLog.open(str(tmp_path / "log"))
        return {request_id for file in log.files(kind) for request_id, _ in read_lines(file)}

    def send():
        with suppress(OSError, HTTPException):
            while True:
                told = {"request_id": f"req_{uuid.uuid4().hex}", "question": "round", "was_right": True}
                if call(url, {"outcomes": [told]}, "/v1/outcomes")[0] == 200:
                    acknowledged.append(told["request_id"])

    with (
        endpoint(tmp_path, *arguments, status=-signal.SIGKILL) as (url, command),
        ThreadPoolExecutor(8) as pool,
    ):
        processes, senders = (
            [command, *command.children(recursive=True)],
            [pool.submit(send) for _ in range(8)],
        )
        wait_for(lambda: len(acknowledged) > 500)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert [sender.result() for sender in senders] == [None] * 8
    assert logged("outcomes") >= set(acknowledged)

    # A clean stop writes the decisions in hand.
    with endpoint(tmp_path, *arguments) as (url, _):
        request_id = call(url, REQUEST)[2]["x-typesafe-request-id"]
    assert logged("decisions") == {request_id}


def test_a_stop_that_cannot_store_its_decisions_keeps_them_for_later(backbone, tmp_path):
    with endpoint(tmp_path, f"base:{backbone}", "--decisions", tmp_path / "log") as (url, _):
        (tmp_path / "log/decisions").write_text("a file where the folder should be")
        assert [call(url, REQUEST)[2]["x-branchwise-logged"] for _ in range(3)] == ["true"] * 3
    assert "The last decisions are safe in" in (tmp_path / "stderr").read_text()
    (tmp_path / "log/decisions").unlink()
    files = DecisionLog.open(str(tmp_path / "log")).files("decisions")
    assert sum(1 for file in files for _ in read_lines(file)) == 3
