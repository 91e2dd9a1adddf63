"""Calling an endpoint: by plain HTTP, with the official SDK throughout a block, and with jevcompat."""

import json
import os
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from typesafe_sdk import RetryPolicy, TypeSafeClient

from branchwise_cli.main import branchwise
from branchwise_serve.ports import claimable_port
from toy_task import QUESTIONS

KEY = "a-key"
REQUEST = {"model": "jev-latest", "state": "the box large blue round", "questions": QUESTIONS}


def command(capsys, *arguments):
    branchwise([*map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(capsys.readouterr().out)


def free_port():
    return claimable_port(0)


@contextmanager
def endpoint(folder, *arguments, status=0):
    port, errors = free_port(), folder / "stderr"
    command = [sys.executable, "-m", "branchwise_cli", "serve", *map(str, arguments), "--port", str(port)]
    with errors.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            wait_for(lambda: process.poll() is not None or "Serving at" in errors.read_text())
            assert process.poll() is None, errors.read_text()
            scheme = "https" if "--tls-cert" in arguments else "http"
            assert f"Serving at {scheme}://" in errors.read_text()
            yield f"{scheme}://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()
    assert process.returncode == status
    assert "Traceback" not in errors.read_text()


def a_replica(command, deployment):
    for child in command.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if f"branchwise:{deployment}" in " ".join(child.cmdline()):
                return child
    raise LookupError(deployment)


def call(url, body=None, path="/v1/systemone", headers=(), key=KEY):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}", **dict(headers)}
    try:
        response = urllib.request.urlopen(urllib.request.Request(url + path, data, headers), timeout=300)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        assert response.headers["x-typesafe-request-id"].startswith("req_")
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.load(response) if is_json else response.read().decode(), response.headers


def status(url):
    return call(url, path="/status")[1]


def alerts(url):
    return {alert["reason"] for alert in status(url)["alerts"]}


def lost_roles(url):
    return [lost["role"] for lost in status(url)["lost_processes"]]


def metric(url, name, **labels):
    samples = (
        s for family in text_string_to_metric_families(call(url, path="/metrics")[1]) for s in family.samples
    )
    return sum(
        s.value for s in samples if s.name == f"branchwise_{name}" and labels.items() <= s.labels.items()
    )


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


@contextmanager
def sdk_traffic(url, model, retries, threads=2, state=REQUEST["state"], pause=0.05, timeout=None):
    """Yields the replies so far. No call may fail."""
    replies, failures, stop = [], [], threading.Event()

    def send():
        options = {} if retries else {"retry": RetryPolicy(max_retries=0)}
        with TypeSafeClient(base_url=url, api_key=KEY, timeout=timeout, **options) as sdk:
            while not stop.wait(pause):
                try:
                    replies.append(sdk.system_one(model=model, state=state, questions=QUESTIONS))
                except Exception as error:
                    failures.append(error)

    senders = [threading.Thread(target=send) for _ in range(threads)]
    for sender in senders:
        sender.start()
    try:
        wait_for(lambda: replies or failures)
        yield replies
    finally:
        stop.set()
        for sender in senders:
            sender.join()
    assert not failures, failures


def answered_by(replies, version):
    """Waits for ten more replies in a row from it."""
    count = len(replies)
    wait_for(lambda: len(replies) >= count + 10 and {reply.model for reply in replies[-10:]} == {version})


def jevcompat(url, folder, has_keys):
    command = [Path(sys.executable).with_name("jevcompat"), "test", url, "--json", folder / "jevcompat.json"]
    done = subprocess.run(
        command + ["--key-env", "KEY"] * has_keys,
        env=os.environ | {"KEY": KEY},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
