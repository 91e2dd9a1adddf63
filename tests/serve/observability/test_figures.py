"""Metrics, canary figures and the log stay right when several ingresses keep them."""

import json
import random
import uuid
from collections import Counter

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from branchwise.cluster.ray_compat import RayStore
from branchwise_serve.control import members
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.observability import log_file
from branchwise_serve.observability.figures import Figures, Overview, Past, add_up
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.shared_state import FIGURES, IngressMember


def exposed(monitor, figures, past):
    text = generate_latest(Overview(monitor.registry.collect(), figures, past, {}, {}, 2)).decode()
    totals = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            totals[sample.name.removeprefix("branchwise_"), *sample.labels.values()] += sample.value
    return totals


def test_two_ingresses_counts_histograms_canaries_and_alerts_add_up():
    monitors, total = [Monitor(), Monitor()], Figures()
    for monitor, seconds, message in zip(monitors, (0.002, 4), ("The store is full.", None), strict=True):
        monitor.requests.labels("a/1", 200).inc(3)
        monitor.latency.labels("a/1", "total").observe(seconds)
        monitor.alert("", "decision_log_failing", message)
        monitor.comparisons["a"].candidate.requests += 1
        monitor.comparisons["a"].candidate.seconds.append(seconds)
        total.add(monitor.figures())
    found = exposed(monitors[0], total, Past())
    assert found["requests_total", "a/1", "200"] == 6
    assert [found["latency_seconds_bucket", most, "a/1", "total"] for most in ("0.001", "1.0", "5.0")] == [
        0,
        1,
        2,
    ]
    assert found["alert", "decision_log_failing", ""] == 1
    candidate = total.comparisons["a"].summary()["candidate"]
    assert (candidate["requests"], round(candidate["p50_ms"])) == (2, 2001)
    assert monitors[0].comparisons["a"].candidate.requests == 1


def test_no_counter_falls_or_doubles_as_ingresses_come_and_go(cluster, tmp_path):
    rng, living, counted, killed = random.Random(0), {}, 0, 0
    controller = Monitor(tmp_path / "log")

    class Watched(RayStore):
        """A scrape may come between any two of the controller's writes."""

        def list_living(self):
            return set(living)

        def remove(self, key):
            assert exposed(controller, *add_up(self))["outcomes_total",] == counted
            super().remove(key)

    shared_state = Watched(uuid.uuid4().hex)
    for number in range(30):
        member = IngressMember(f"ingress#{number}", "127.0.0.1")
        shared_state.put(member.key, member)
        living[member.name] = Monitor()
        for name, monitor in living.items():
            monitor.outcomes.inc()
            counted += 1
            shared_state.put(FIGURES + name, monitor.figures())
        if rng.random() < 0.8:
            ended = IngressMember(rng.choice(list(living)), "")
            del living[ended.name]
            if rng.random() < 0.5:
                shared_state.remove(ended.key)
            else:
                killed += 1
        alive = members.sweep(shared_state, RoutingTable(()), controller)
        assert {member.name for member in alive} == living.keys()
        found = exposed(controller, *add_up(shared_state))
        assert (found["outcomes_total",], found["lost_processes_total", "ingress"]) == (counted, killed)
    assert len(shared_state.keys(FIGURES)) == len(living)


def test_writers_that_share_a_rotating_log_lose_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "LOG_BYTES", 20_000)
    monkeypatch.setattr(log_file, "CHECK_SECONDS", 0)
    rng, monitors = random.Random(0), [Monitor(tmp_path / "log") for _ in range(3)]
    for number in range(1000):
        rng.choice(monitors).log("request", number=number)
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert [file.name for file in files] == ["log.3", "log.2", "log.1", "log"]
    lines = [json.loads(line)["number"] for file in files for line in file.read_text().splitlines()]
    assert lines == list(range(1000))
    for number in range(2000):
        rng.choice(monitors).log("request", number=number)
    assert len(list(tmp_path.iterdir())) == 1 + log_file.LOGS_KEPT
