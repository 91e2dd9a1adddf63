"""Adding up what each ingress has counted, so that any of them can speak for the whole endpoint."""

import time
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from branchwise_serve.observability.canary import Comparison
from branchwise_serve.observability.learning import Learning
from branchwise_serve.shared_state import FIGURES, PAST, Alerts, SharedState

# A replica reports its queue with each answer, so one that is silent for this long has none.
QUEUE_REPORT_SECONDS = 15
REMEMBERED = 20
ROLES = ("controller", "ingress", "replica")

Sample = tuple[str, str, tuple[tuple[str, str], ...]]
"""A metric's name, one of its samples' names, and that sample's labels."""


@dataclass
class Figures:
    """What one ingress, or several together, have seen since they started."""

    samples: dict[Sample, float] = field(default_factory=dict)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    """By the route's `trial_key`."""
    alerts: Alerts = field(default_factory=dict)
    queues: dict[str, tuple[float, str, int]] = field(default_factory=dict)
    """By replica: when it last answered, its pool, and the tokens that it then had queued."""

    def add(self, other: "Figures") -> None:
        for sample, value in other.samples.items():
            self.samples[sample] = self.samples.get(sample, 0) + value
        for key, comparison in other.comparisons.items():
            self.comparisons.setdefault(key, Comparison()).add(comparison)
        for key_of_alert, message in other.alerts.items():
            self.alerts[key_of_alert] = self.alerts.get(key_of_alert) or message
        for replica, report in other.queues.items():
            self.queues[replica] = max(report, self.queues.get(replica, report))

    def queued_tokens(self, pool: str) -> int:
        oldest = time.time() - QUEUE_REPORT_SECONDS
        return sum(tokens for at, of_pool, tokens in self.queues.values() if of_pool == pool and at > oldest)


@dataclass
class Past:
    """What is kept of processes that have ended. Their counts stay in the sums, so no counter ever falls."""

    figures: Figures = field(default_factory=Figures)
    ingresses: deque[str] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    """The latest whose figures it took over. Their own entries may not have been removed yet."""
    losses: deque[dict[str, str]] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    losses_by_role: Counter[str] = field(default_factory=Counter)

    def add_loss(self, loss: dict[str, str]) -> None:
        self.losses.append(loss)
        self.losses_by_role[loss["role"]] += 1

    def take_over(self, ingress: str, figures: Figures, trials: Container[str]) -> None:
        if ingress not in self.ingresses:
            self.ingresses.append(ingress)
            self.figures.add(Figures(figures.samples, figures.comparisons))
        comparisons = self.figures.comparisons
        self.figures.comparisons = {key: comparisons[key] for key in comparisons if key in trials}


def add_up(shared_state: SharedState) -> tuple[Figures, Past]:
    """Returns the whole endpoint's figures. It reads only what is shared, so every ingress gets the same."""
    # In this order, figures that move into the past meanwhile are counted exactly once.
    current = shared_state.read_all(FIGURES)
    past: Past = shared_state.read(PAST) or Past()
    total = Figures()
    total.add(past.figures)
    for key, figures in current.items():
        if key.removeprefix(FIGURES) not in past.ingresses:
            total.add(figures)
    return total, past


def _gauge(name: str, about: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"branchwise_{name}", about, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge


@dataclass
class Overview(Collector):
    """The whole endpoint at one moment."""

    metrics: Iterable[Metric]
    """One ingress's own, for their names and types."""
    figures: Figures
    past: Past
    serving: Mapping[str, str]
    """The version behind each route."""
    replicas: Mapping[str, int]
    ingresses: int
    learning: Learning | None = None

    def collect(self) -> Iterator[Metric]:
        metrics = {
            metric.name: Metric(metric.name, metric.documentation, metric.type) for metric in self.metrics
        }
        for (name, sample, labels), value in self.figures.samples.items():
            metrics[name].add_sample(sample, dict(labels), value)
        yield from metrics.values()
        queued = {(pool,): self.figures.queued_tokens(pool) for pool in self.replicas}
        yield _gauge("queued_tokens", "Not yet answered.", ["pool"], queued)
        replicas = {(pool,): count for pool, count in self.replicas.items()}
        yield _gauge("replicas", "Running and warm.", ["pool"], replicas)
        yield _gauge("ingresses", "Running.", [], {(): self.ingresses})
        serving = dict.fromkeys(self.serving.items(), 1)
        yield _gauge("serving", "1 for the version behind each name.", ["route", "model"], serving)
        alerts = {key: float(message is not None) for key, message in self.figures.alerts.items()}
        yield _gauge("alert", "1 while it needs attention.", ["route", "reason"], alerts)
        lost = CounterMetricFamily("branchwise_lost_processes", "That died or broke.", labels=["role"])
        for role in ROLES:
            lost.add_metric([role], self.past.losses_by_role[role])
        yield lost
        if self.learning:
            yield from self.learning.collect()
