"""The real command, killed and stopped: what it acknowledged, whom it lets in, and what it leaves behind."""

import gzip
import json
import signal
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPException

import psutil
import pytest
from ray import serve

from aliases import point
from answers import save_checkpoint
from branchwise.formats.decision_log import DecisionLog, read_lines
from branchwise.formats.manifest import Manifest
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise_serve.control.routes import first_routes
from branchwise_serve.ray.deploy import deploy, serving
from branchwise_serve.settings import ServeSettings
from calling import KEY, REQUEST, a_replica, call, command, endpoint, status, wait_for

pytestmark = pytest.mark.slow


@contextmanager
def traffic(url):
    """Yields the ids of the decisions that were acknowledged as logged."""
    acknowledged, stop = [], threading.Event()

    def send():
        while not stop.wait(0.005):
            with suppress(OSError, HTTPException, ValueError):
                headers = call(url, REQUEST | {"state": "a box for ann@x.com"})[2]
                if headers["x-branchwise-logged"] == "true":
                    acknowledged.append(headers["x-typesafe-request-id"])

    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(send) for _ in range(4)]
        try:
            yield acknowledged
        finally:
            stop.set()
    assert [sender.result() for sender in senders] == [None] * 4


def in_files(folder):
    """Reads no journal, as `DecisionLog` would."""
    files = folder.glob("decisions/*/*.gz")
    return [json.loads(line)["request_id"] for file in files for line in gzip.open(file)]


def test_no_acknowledged_decision_is_lost_or_doubled_when_an_ingress_or_everything_is_killed(
    backbone, tmp_path
):
    folder = tmp_path / "log"
    options = ["--decisions", folder, "--redact", r"EMAIL=\w+@\w+\.com", "--min-ingresses", 2]
    with (
        endpoint(tmp_path, f"base:{backbone}", *options, status=-signal.SIGKILL) as (url, server),
        traffic(url) as acknowledged,
    ):
        wait_for(lambda: len(acknowledged) > 50)
        a_replica(server, "ingress").kill()
        before = set(acknowledged)
        wait_for(lambda: before <= set(in_files(folder)), 60)
        wait_for(lambda: set(acknowledged) - set(in_files(folder)))
        for process in [server, *server.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    log = DecisionLog.open(str(folder))
    assert not any(b"ann@" in segment.path.read_bytes() for segment in log.segments())
    found = [request_id for file in log.files("decisions") for request_id, _ in read_lines(file)]
    assert set(acknowledged) <= set(found) and len(found) == len(set(found))


def test_a_killed_ingress_is_no_loss_to_a_stop_and_a_revoked_key_needs_no_controller(backbone, tmp_path):
    (keys := tmp_path / "keys").write_text(f"{KEY}\nrevoked\n")
    with endpoint(tmp_path, f"base:{backbone}", "--decisions", tmp_path / "log", "--keys", keys) as (
        url,
        server,
    ):
        (controller := a_replica(server, "controller")).suspend()
        try:
            assert call(url, path="/v1/models", key="revoked")[0] == 200
            keys.write_text(f"{KEY}\n")
            wait_for(lambda: call(url, path="/v1/models", key="revoked")[0] == 401, 10)
        finally:
            controller.resume()
        request_id = call(url, REQUEST)[2]["x-typesafe-request-id"]
        a_replica(server, "ingress").kill()
    assert in_files(tmp_path / "log") == [request_id]


def test_a_promoted_versions_patterns_reach_decisions_and_outcomes(backbone, cluster, tmp_path, capsys):
    def register(seed, pattern):
        manifest = Manifest.read(folder := save_checkpoint(tmp_path / str(seed), backbone, "masking", seed))
        manifest.spec.redact = {"PII": pattern}
        manifest.write(folder)
        return import_version(Registry(), folder).uri

    point(register(0, r"555-\d+"))
    log = tmp_path / "log"
    settings = ServeSettings(decisions={"location": str(log)}, max_replicas=1, poll_seconds=0.3)
    told = {}
    with serving(first_routes(["models:/masking@champion"]), 0, settings, "masking") as (url, _):
        for secret, version in (("555-0199", "masking/1"), ("ann@x.com", "masking/2")):
            wait_for(lambda version=version: status(url)["models"][0]["model"] == version)
            menu = {"type": "choice", "criteria": {"red": None, secret: None}}
            _, body, headers = call(url, REQUEST | {"state": secret, "questions": {f"is {secret}": menu}})
            assert secret in body["answers"][f"is {secret}"]["probabilities"]
            told[secret] = {
                "request_id": headers["x-typesafe-request-id"],
                "question": f"is {secret}",
                "label": secret,
            }
            if version == "masking/1":
                point(register(1, r"\w+@\w+\.com"))
        assert call(url, {"outcomes": list(told.values())}, "/v1/outcomes")[0] == 200
    (tmp_path / "told.jsonl").write_text("\n".join(map(json.dumps, told.values())))
    command(capsys, "feedback", "add", log, tmp_path / "told.jsonl")
    stored = b"".join(gzip.decompress(file.read_bytes()) for file in log.rglob("*.gz"))
    assert stored.count(b"\n") == 6 and not any(secret.encode() in stored for secret in told)
    outcomes = command(capsys, "feedback", "report", log)["outcomes"]
    assert (outcomes["used"], outcomes["duplicate"], outcomes["unmatched"]) == (2, 2, 0)


def probe(url):
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def test_the_last_ingress_of_a_node_fails_its_checks_and_serves_on(backbone, tmp_path):
    options = ["--spread-ingresses", "--min-ingresses", 2]
    with endpoint(tmp_path, f"base:{backbone}", *options) as (url, server):
        assert probe(f"{url}/ready") == probe(f"{url}/-/healthz") == 200
        server.terminate()
        wait_for(lambda: probe(f"{url}/-/healthz") == 503, 60)
        time.sleep(8)
        assert (probe(f"{url}/ready"), probe(f"{url}/health"), call(url, REQUEST)[0]) == (503, 200, 200)
        wait_for(lambda: server.status() == psutil.STATUS_ZOMBIE)


def test_a_deploy_leaves_nothing_in_rays_store_once_it_is_replaced_or_deleted(backbone, cluster):
    routes, settings = first_routes([f"base:{backbone}"]), ServeSettings(max_replicas=1)
    first = deploy(routes, 0, settings, "tidy")[1].shared_state.remote().result()
    assert first.keys("")
    url, ingress = deploy(routes, 0, settings, "tidy")
    second = ingress.shared_state.remote().result()
    wait_for(lambda: not first.keys(""), 60)
    assert second.name != first.name and call(url, REQUEST)[0] == 200
    serve.delete("tidy")
    assert not second.keys("")
    with serving(routes, 0, settings, "tidy") as (_, ingress):
        third = ingress.shared_state.remote().result()
    assert not third.keys("")
