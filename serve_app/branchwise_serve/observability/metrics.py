"""What the engineer on call sees: Prometheus metrics, alerts, and JSON logs that never hold a state."""

import json
import logging
import time
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from branchwise_serve.messages import Answered

LOG_BYTES = 100 * 2**20
LOGS_KEPT = 4
# A replica reports its queue with each answer, so one that is silent for this long has none.
QUEUE_REPORT_SECONDS = 15
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)


class Monitor:
    """The endpoint's metrics, alerts and log."""

    def __init__(self, log: Path | None = None) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "branchwise", "registry": self.registry}
        self.requests = Counter("requests", "Replies to POST /v1/systemone.", ["model", "status"], **common)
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
        self.decisions = Counter(
            "logged_decisions", "Written, or dropped for lack of room.", ["fate"], **common
        )
        self.outcomes = Counter("outcomes", "Stored and acknowledged.", **common)
        self.queued = Gauge("queued_tokens", "Not yet answered.", ["pool"], **common)
        self.replicas = Gauge("replicas", "Running and warm.", ["pool"], **common)
        self.serving = Gauge("serving", "1 for the version behind each name.", ["route", "model"], **common)
        self._alerting = Gauge("alert", "1 while it needs attention.", ["route", "reason"], **common)

        self.alerts: dict[tuple[str, str], str] = {}
        self._queues: dict[str, tuple[str, int, float]] = {}
        self._log = logging.Logger("branchwise.endpoint")
        if log:
            self._log.addHandler(RotatingFileHandler(log, maxBytes=LOG_BYTES, backupCount=LOGS_KEPT))
        else:
            self._log.addHandler(logging.StreamHandler())

    def log(self, event: str, **fields: Any) -> None:
        self._log.info(json.dumps({"time": datetime.now(UTC).isoformat(), "event": event, **fields}))

    def alert(self, route: str, reason: str, message: str | None) -> None:
        """Raises an alert, or clears it if `message` is None."""
        self._alerting.labels(route, reason).set(message is not None)
        was = self.alerts.pop((route, reason), None)
        if message is not None:
            self.alerts[route, reason] = message
        if (was is None) != (message is None):
            self.log("alert" if message else "resolved", route=route, reason=reason, message=message or was)

    def changed(self, route: str, old_model: str, model: str, canary: str | None) -> None:
        self.serving.remove(route, old_model)
        self.serving.labels(route, model).set(1)
        self.log("rollout", route=route, model=model, canary=canary)

    def answered(self, model: str, pool: str, answered: Answered, is_mirror: bool = False) -> None:
        """Counts an answer. A mirror is work for the replica, but no caller's request."""
        self.fill.labels(model).observe(answered.pack_fill)
        self.tokens.labels(model, "computed").inc(answered.computed_tokens)
        self.tokens.labels(model, "cache").inc(answered.reused_tokens)
        self._queues[answered.replica] = pool, answered.queued_tokens, time.monotonic()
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

    def exposition(self, pools: list[str]) -> bytes:
        oldest = time.monotonic() - QUEUE_REPORT_SECONDS
        self._queues = {replica: report for replica, report in self._queues.items() if report[2] > oldest}
        for pool in pools:
            queued = sum(tokens for replica_pool, tokens, _ in self._queues.values() if replica_pool == pool)
            self.queued.labels(pool).set(queued)
        return generate_latest(self.registry)
