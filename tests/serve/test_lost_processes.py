"""An endpoint with two ingresses, whose controller and one of whose ingresses are killed under load."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from aliases import point
from answers import save_checkpoint
from branchwise.registry.aliases import Aliases
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise_serve.control.routes import first_routes
from branchwise_serve.ray.deploy import serving
from branchwise_serve.settings import ServeSettings
from calling import (
    REQUEST,
    a_replica,
    alerts,
    answered_by,
    call,
    free_port,
    lost_roles,
    metric,
    sdk_traffic,
    wait_for,
)

CALLERS = 4


@pytest.fixture(scope="module")
def url(cluster, backbone, tmp_path_factory):
    """Serves the first of the two versions of `mortal`."""
    folder = tmp_path_factory.mktemp("mortal")
    for seed in range(2):
        import_version(Registry(), save_checkpoint(folder / str(seed), backbone, "mortal", seed))
    point("models:/mortal/1")
    settings = ServeSettings(
        min_ingresses=2, max_replicas=1, poll_seconds=0.3, queue_tokens=100_000, queue_seconds=120
    )
    with serving(first_routes(["models:/mortal@champion"]), free_port(), settings) as (url, _):
        yield url


def kill(deployment):
    process = a_replica(psutil.Process(), deployment)
    process.kill()
    process.wait(60)


def connect_to_each_ingress(url):
    connections = {}

    def has_both():
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
        connection.request("GET", "/health")
        with connection.getresponse() as response:
            response.read()
        if connections.setdefault(response.headers["x-branchwise-ingress"], connection) is not connection:
            connection.close()
        return len(connections) == 2

    wait_for(has_both)
    return connections


@contextmanager
def plain_traffic(connections):
    """Yields each connection's statuses and errors so far. It reconnects, but retries nothing."""
    results, stop = [[] for _ in connections], threading.Event()

    def send(connection, statuses):
        with closing(connection):
            while not stop.wait(0.02):
                try:
                    connection.request("POST", "/v1/systemone", json.dumps(REQUEST))
                    with connection.getresponse() as response:
                        response.read()
                        statuses.append(response.status)
                except (OSError, http.client.HTTPException) as error:
                    statuses.append(error)
                    connection.close()

    with ThreadPoolExecutor(len(connections)) as pool:
        senders = pool.map(send, connections, results)
        try:
            yield results
        finally:
            stop.set()
        list(senders)


def wait_for_more_answers(results):
    counts = [statuses.count(200) + 10 for statuses in results]
    wait_for(
        lambda: all(statuses.count(200) >= count for statuses, count in zip(results, counts, strict=True))
    )


def test_no_call_fails_across_a_promotion_a_killed_controller_and_a_rollback(url):
    with sdk_traffic(url, "mortal", retries=False, threads=CALLERS, timeout=120) as replies:
        point("models:/mortal/2")
        answered_by(replies, "mortal/2")
        kill("controller")
        wait_for(lambda: alerts(url) == {"controller_down"})
        answered_by(replies, "mortal/2")
        Aliases(Registry(), "mortal").roll_back("champion", None)
        answered_by(replies, "mortal/1")
    wait_for(lambda: not alerts(url) and lost_roles(url)[-1:] == ["controller"])


def test_a_killed_ingress_breaks_only_its_own_connections_and_the_sdk_retries_those(url):
    with sdk_traffic(url, "mortal", retries=True, threads=CALLERS, timeout=120) as replies:
        before = connect_to_each_ingress(url)
        with plain_traffic(list(before.values())) as results:
            wait_for_more_answers(results)
            counted = metric(url, "requests_total")
            kill("ingress")
            wait_for_more_answers(results)
            answered_by(replies, replies[-1].model)
            assert metric(url, "requests_total") >= counted
            wait_for(lambda: call(url, path="/health")[2]["x-branchwise-ingress"] not in before)
    # On a crowded machine, an ingress that has fallen behind may shed a request.
    spared, broken = sorted(
        ([one for one in statuses if one not in (200, 529)] for statuses in results), key=len
    )
    # A second error is a connection that was made just as the port closed.
    assert not spared and len(broken) in (1, 2) and not any(isinstance(one, int) for one in broken)
    wait_for(lambda: metric(url, "lost_processes_total", role="ingress") == 1)
