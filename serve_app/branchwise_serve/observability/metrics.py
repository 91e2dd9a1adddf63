"""What the engineer on call sees: Prometheus metrics, alerts, and JSON logs that never hold a state."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Container
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from branchwise_serve.messages import Answered
from branchwise_serve.observability.canary import Comparison
from branchwise_serve.observability.figures import QUEUE_REPORT_SECONDS, Figures, samples_of
from branchwise_serve.observability.log_file import LogFile
from branchwise_serve.shared_state import Alerts

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)


class Monitor:
    """One process's metrics, alerts and log."""

    def __init__(self, log: Path | None = None) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "branchwise", "registry": self.registry}
        self.requests = Counter("requests", "Replies to requests for answers.", ["model", "status"], **common)
        self.refusals = Counter("refusals", "Replies other than 200.", ["model", "reason"], **common)
        self.latency = Histogram(
            "latency_seconds", "Of answers, by phase.", ["model", "phase"], buckets=_SECONDS, **common
        )
        self.fill = Histogram(
            "pack_fill", "Of the pass that a request ran in.", ["model"], buckets=_SHARES, **common
        )
        self.tokens = Counter("tokens", "Computed, or taken from the cache.", ["model", "source"], **common)
        self.warnings = Counter("guard_warnings", "On unfamiliar states.", ["model", "type"], **common)
        self.question_warnings = Counter("question_warnings", "On answers.", ["model", "type"], **common)
        self.top = Histogram(
            "confidence", "Each answer's top probability.", ["model", "type"], buckets=_SHARES, **common
        )
        self.compared = Counter(
            "canary_questions", "Answered by both versions.", ["model", "agreed"], **common
        )
        self.canary_errors = Counter("canary_errors", "Hidden from callers.", ["model"], **common)
        self.retries = Counter("retries", "Requests sent again because a replica died.", ["model"], **common)
        self.escalations = Counter(
            "escalations", "Questions meant for a larger model.", ["model", "reason", "outcome"], **common
        )
        self.decisions = Counter(
            "logged_decisions", "Written to the journal, or dropped.", ["fate"], **common
        )
        self.outcomes = Counter("outcomes", "Stored and acknowledged.", **common)

        self.watched: Alerts = {}
        self.comparisons: dict[str, Comparison] = defaultdict(Comparison)
        """Each canary beside its holder, by the route's `trial_key`."""
        self._queues: dict[str, tuple[float, str, int]] = {}
        self._log = LogFile(log) if log else sys.stderr

    @property
    def alerts(self) -> Alerts:
        return {key: message for key, message in self.watched.items() if message is not None}

    def log(self, event: str, **fields: Any) -> None:
        self._log.write(json.dumps({"time": datetime.now(UTC).isoformat(), "event": event, **fields}) + "\n")

    def alert(self, route: str, reason: str, message: str | None) -> None:
        """Raises an alert, or clears it if `message` is None."""
        was = self.watched.get((route, reason))
        self.watched[route, reason] = message
        if (was is None) != (message is None):
            self.log("alert" if message else "resolved", route=route, reason=reason, message=message or was)

    def answered(self, model: str, pool: str, answered: Answered, is_mirror: bool = False) -> None:
        """Counts an answer. A mirror is work for the replica, but no caller's request."""
        self.fill.labels(model).observe(answered.pack_fill)
        self.tokens.labels(model, "computed").inc(answered.computed_tokens)
        self.tokens.labels(model, "cache").inc(answered.reused_tokens)
        self._queues[answered.replica] = time.time(), pool, answered.queued_tokens
        if is_mirror:
            return
        for phase, seconds in answered.seconds.items():
            self.latency.labels(model, phase).observe(seconds)
        for kind in answered.warnings:
            self.warnings.labels(model, kind).inc()
        for kind in answered.question_warnings:
            self.question_warnings.labels(model, kind).inc()
        for kind, probability in answered.top_probabilities:
            self.top.labels(model, kind).observe(probability)

    def canary_failed(self, model: str, reason: str, cause: str | None) -> None:
        self.canary_errors.labels(model).inc()
        self.log("canary_error", model=model, reason=reason, cause=cause)

    def keep_trials(self, keys: Container[str]) -> None:
        for ended in [key for key in self.comparisons if key not in keys]:
            del self.comparisons[ended]

    def figures(self) -> Figures:
        """Returns a copy, which another thread may read."""
        oldest = time.time() - QUEUE_REPORT_SECONDS
        self._queues = {replica: report for replica, report in self._queues.items() if report[0] > oldest}
        copy = Figures(samples_of(self.registry))
        copy.add(Figures({}, self.comparisons, self.watched, self._queues))
        return copy
