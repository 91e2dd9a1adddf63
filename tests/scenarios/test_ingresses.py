"""The real command with several ingresses, which are killed, frozen and added under load."""

import http.client
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from aliases import point
from answers import save_checkpoint
from branchwise.registry.aliases import Aliases
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from calling import (
    KEY,
    REQUEST,
    a_replica,
    alerts,
    answered_by,
    call,
    command,
    endpoint,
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
        import_version(Registry(), save_checkpoint(folder / str(seed), backbone, "pair", seed)).uri
        for seed in range(3)
    ]
    point(versions[0])
    (folder / "keys").write_text(f"{KEY}\nlimited 10\n")
    options = ["--min-ingresses", 2, "--min-replicas", 2, "--keys", folder / "keys", "--log", folder / "log"]
    with endpoint(folder, "models:/pair@champion", *options) as (url, process):
        yield SimpleNamespace(url=url, process=process, versions=versions, folder=folder)


def logged(pair):
    return [json.loads(line) for line in (pair.folder / "log").read_text().splitlines()]


def lost_roles(url):
    return [lost["role"] for lost in status(url)["lost_processes"]]


def ingresses_answering(url):
    return {call(url, path="/health")[2][INGRESS] for _ in range(40)}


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
    command(capsys, "models", "canary", "pair", "--stop")


def test_no_call_fails_across_a_promotion_a_killed_controller_and_a_rollback(pair):
    with sdk_traffic(pair.url, "pair", retries=False, threads=8, pause=0.02) as replies:
        point(pair.versions[1])
        answered_by(replies, "pair/2")
        a_replica(pair.process, "controller").kill()
        wait_for(lambda: alerts(pair.url) == {"controller_down"})
        answered_by(replies, "pair/2")
        Aliases(Registry(), "pair").roll_back("champion", None)
        answered_by(replies, "pair/1")
    wait_for(lambda: not alerts(pair.url) and lost_roles(pair.url) == ["controller"])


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
    assert (line["model"], line["ms"] > 1000 * waited - 100) == ("pair/1", True)


@contextmanager
def plain_traffic(url, threads):
    """Yields each call's status or error, with no retries."""
    outcomes, stop = [], threading.Event()

    def send():
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
        while not stop.is_set():
            try:
                connection.request(
                    "POST", "/v1/systemone", json.dumps(REQUEST), {"Authorization": f"Bearer {KEY}"}
                )
                with connection.getresponse() as response:
                    response.read()
                    outcomes.append(response.status)
            except (OSError, http.client.HTTPException) as error:
                outcomes.append(error)
                connection.close()

    with ThreadPoolExecutor(threads) as pool:
        senders = [pool.submit(send) for _ in range(threads)]
        try:
            yield outcomes
        finally:
            stop.set()
    assert [sender.result() for sender in senders] == [None] * threads


def test_a_killed_ingress_fails_only_the_requests_in_its_hands_and_the_sdk_recovers_them(pair):
    before = ingresses_answering(pair.url)
    with plain_traffic(pair.url, 16) as outcomes, sdk_traffic(pair.url, "pair", True, 8, pause=0) as replies:
        wait_for(lambda: len(outcomes) > 200)
        counted = metric(pair.url, "requests_total")
        a_replica(pair.process, "ingress").kill()
        answered_by(replies, replies[-1].model)
        assert metric(pair.url, "requests_total") >= counted
        wait_for(lambda: len(ingresses_answering(pair.url) - before) == 1)
    assert 0 < sum(outcome != 200 for outcome in outcomes) <= 16 + 2  # and any that was just connecting
    assert lost_roles(pair.url)[-1] == "ingress"
    assert metric(pair.url, "lost_processes_total", role="ingress") == 1
    wait_for(lambda: "Lost the ingress" in (pair.folder / "stderr").read_text())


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
