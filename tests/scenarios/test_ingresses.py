"""The real command with several ingresses, which are frozen and added under load."""

import http.client
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from aliases import point
from answers import save_checkpoint
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from calling import (
    KEY,
    REQUEST,
    a_replica,
    call,
    command,
    endpoint,
    lost_roles,
    metric,
    sdk_traffic,
    status,
    wait_for,
)

pytestmark = pytest.mark.slow
INGRESS = "x-branchwise-ingress"


@pytest.fixture(scope="module")
def pair(backbone, tmp_path_factory):
    """Two ingresses and two replicas, on an alias whose model has three versions."""
    folder = tmp_path_factory.mktemp("pair")
    versions = [
        import_version(Registry(), save_checkpoint(folder / str(seed), backbone, "twins", seed)).uri
        for seed in range(3)
    ]
    point(versions[0])
    (folder / "keys").write_text(f"{KEY}\nlimited 10\n")
    options = ["--min-ingresses", 2, "--min-replicas", 2, "--keys", folder / "keys", "--log", folder / "log"]
    with endpoint(folder, "models:/twins@champion", *options) as (url, process):
        yield SimpleNamespace(url=url, process=process, versions=versions, folder=folder)


def logged(pair):
    return [json.loads(line) for line in (pair.folder / "log").read_text().splitlines()]


def test_each_request_is_counted_and_logged_once_and_a_state_has_one_replica(pair):
    headers = [call(pair.url, REQUEST)[2] for _ in range(40)]
    assert len({one[INGRESS] for one in headers}) == 2
    assert len({one["x-branchwise-replica"] for one in headers}) == 1
    wait_for(lambda: metric(pair.url, "requests_total") == 40)
    assert {metric(pair.url, "latency_seconds_count", phase="total") for _ in range(10)} == {40}
    lines = [(line["request_id"], line["ingress"]) for line in logged(pair) if line["event"] == "request"]
    assert lines == [(one["x-typesafe-request-id"], one[INGRESS]) for one in headers]


def test_a_rate_limit_is_not_doubled(pair):
    started, codes = time.monotonic(), Counter()
    while time.monotonic() < started + 15:
        codes[call(pair.url, REQUEST, key="limited")[0]] += 1
    allowed = 10 * (time.monotonic() - started)
    assert 0.8 * allowed < codes[200] < allowed + 30 < codes[429]


def test_a_canarys_figures_are_both_ingresses(pair, capsys):
    command(capsys, "models", "canary", pair.versions[2], "--shadow")
    wait_for(lambda: all(status(pair.url)["models"][0]["canary"] for _ in range(20)))
    for _ in range(30):
        call(pair.url, REQUEST)

    def requests():
        return {status(pair.url)["models"][0]["canary"]["candidate"]["requests"] for _ in range(10)}

    wait_for(lambda: requests() == {30}, 30)
    command(capsys, "models", "canary", "twins", "--stop")


def test_a_version_stays_for_an_ingress_that_still_uses_it_and_the_log_has_the_whole_wait(pair):
    connections = {}
    while len(connections) < 2:
        connection = http.client.HTTPConnection(urlsplit(pair.url).netloc, timeout=120)
        connection.request("GET", "/health")
        with connection.getresponse() as response:
            response.read()
            connections[response.headers[INGRESS]] = connection
    frozen = a_replica(pair.process, "ingress")
    ports = {found.raddr.port for found in frozen.net_connections() if found.raddr}
    (stuck,) = [one for one in connections.values() if one.sock.getsockname()[1] in ports]
    rollouts = sum(line["event"] == "rollout" for line in logged(pair))
    frozen.suspend()
    try:
        started = time.monotonic()
        stuck.request("POST", "/v1/systemone", json.dumps(REQUEST), {"Authorization": f"Bearer {KEY}"})
        point(pair.versions[1])
        wait_for(lambda: sum(line["event"] == "rollout" for line in logged(pair)) > rollouts)
        time.sleep(5)  # more than a replica takes to let a retired version go
    finally:
        frozen.resume()
    waited = time.monotonic() - started
    response = stuck.getresponse()
    # Its own 529, if the freeze outlasted the queue's seconds. A version that had gone would be a 500.
    assert response.status in (200, 529)
    (line,) = [
        one for one in logged(pair) if one.get("request_id") == response.headers["x-typesafe-request-id"]
    ]
    assert (line["model"], line["ms"] > 1000 * waited - 100) == ("twins/1", True)


def test_a_busy_ingress_gets_company_and_no_call_fails_when_that_leaves(backbone, tmp_path):
    scaling = ["--max-ingresses", 2, "--upscale-seconds", 1, "--downscale-seconds", 5]
    # Slow to parse, and refused before it reaches a replica.
    heavy = json.dumps(REQUEST | {"model": "unknown", "state": [[0] * 100] * 500}).encode()
    with endpoint(tmp_path, f"base:{backbone}", *scaling) as (url, _):
        stop = threading.Event()

        def load():
            while not stop.is_set():
                assert call(url, heavy)[0] in (400, 529)

        with ThreadPoolExecutor(3) as pool:
            senders = [pool.submit(load) for _ in range(3)]
            try:
                wait_for(lambda: status(url)["ingresses"] == 2)
            finally:
                stop.set()
        assert [sender.result() for sender in senders] == [None] * 3
        with sdk_traffic(url, "jev-latest", retries=False, threads=8, pause=0.2):
            wait_for(lambda: status(url)["ingresses"] == 1)
        assert lost_roles(url) == []


def test_a_frozen_replica_loses_its_requests_to_another_and_a_frozen_ingress_is_replaced(pair):
    wait_for(lambda: status(pair.url)["models"][0]["replicas"] == 2)
    frozen = a_replica(pair.process, "model-0")
    frozen.suspend()
    with ThreadPoolExecutor(20) as pool:
        codes = pool.map(lambda number: call(pair.url, REQUEST | {"state": f"box {number}"})[0], range(20))
        assert set(codes) == {200}
    wait_for(lambda: metric(pair.url, "retries_total"), 30)
    ingress = a_replica(pair.process, "ingress")
    ingress.suspend()
    wait_for(lambda: not (frozen.is_running() or ingress.is_running()), 120)
    wait_for(lambda: sorted(lost_roles(pair.url)[-2:]) == ["ingress", "replica"])
    wait_for(lambda: "Lost the ingress" in (pair.folder / "stderr").read_text())


def test_a_stop_answers_a_request_that_is_still_arriving(backbone, tmp_path):
    body = json.dumps(REQUEST).encode()
    with endpoint(tmp_path, f"base:{backbone}") as (url, process):
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
        connection.request("POST", "/v1/systemone", body[:10], {"Content-Length": str(len(body))})
        process.terminate()
        time.sleep(10)
        connection.send(body[10:])
        assert connection.getresponse().status == 200
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE)
