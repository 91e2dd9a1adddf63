"""What the engineer on call sees: Prometheus metrics, alerts, and JSON logs that never hold a state."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Container, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from pydantic_core import to_json

from branchwise.contract.answers import WORDS_SUFFIX, Wire, get_probabilities
from branchwise_serve.messages import Answered, list_warnings
from branchwise_serve.observability.canary import Comparison
from branchwise_serve.observability.figures import QUEUE_REPORT_SECONDS, Figures
from branchwise_serve.observability.log_file import LogFile
from branchwise_serve.shared_state import Alerts

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)


@lru_cache(4096)
def labelled(metric: Counter | Histogram, *labels: object) -> Any:
    """Returns `metric.labels`, which would cost more than the counting."""
    return metric.labels(*labels)


def _name_tier(answer: Wire) -> str:
    if "x_escalated" in answer:
        return "escalated"
    return "words" if answer.get("x_model", "").endswith(WORDS_SUFFIX) else "backbone"


class Monitor:
    """One process's metrics, alerts and log."""

    def __init__(self, log: Path | None = None) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, "branchwise", registry=self.registry)

        def histogram(name: str, about: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(name, about, labels, "branchwise", registry=self.registry, buckets=buckets)

        self.requests = counter("requests", "Replies to requests for answers.", "model", "status")
        self.refusals = counter("refusals", "Replies other than 200.", "model", "reason")
        self.states = counter("states", "Answered, alone or in batches.", "model")
        self.answers = counter("answers", "By the words, the backbone or a larger model.", "model", "tier")
        self.latency = histogram("latency_seconds", "Of answers, by phase.", _SECONDS, "model", "phase")
        self.fill = histogram("pack_fill", "Of the pass that a request ran in.", _SHARES, "model")
        self.tokens = counter("tokens", "Computed, or taken from the cache.", "model", "source")
        self.warnings = counter("guard_warnings", "On unfamiliar states.", "model", "type")
        self.question_warnings = counter("question_warnings", "On answers.", "model", "type")
        self.top = histogram("confidence", "Each answer's top probability.", _SHARES, "model", "type")
        self.compared = counter("canary_questions", "Answered by both versions.", "model", "agreed")
        self.canary_errors = counter("canary_errors", "Hidden from callers.", "model")
        self.retries = counter("retries", "Requests sent again because a replica died.", "model")
        self.escalations = counter(
            "escalations", "Questions meant for a larger model.", "model", "reason", "outcome"
        )
        self.decisions = counter("logged_decisions", "Written to the journal, or dropped.", "fate")
        self.outcomes = counter("outcomes", "Stored and acknowledged.")

        self.watched: Alerts = {}
        self.comparisons: dict[str, Comparison] = defaultdict(Comparison)
        """Each canary beside its holder, by the route's `trial_key`."""
        self._queues: dict[str, tuple[float, str, int]] = {}
        self._log = LogFile(log) if log else sys.stderr

    def log(self, event: str, **fields: Any) -> None:
        self._log.write(json.dumps({"time": datetime.now(UTC).isoformat(), "event": event, **fields}) + "\n")

    def log_request(self, fields: dict[str, Any]) -> None:
        """Does as `log`, but sooner, since these fields are known to be valid Unicode."""
        line = to_json({"time": datetime.now(UTC).isoformat(), "event": "request", **fields})
        self._log.write(f"{line.decode()}\n")

    def alert(self, route: str, reason: str, message: str | None) -> None:
        """Raises an alert, or clears it if `message` is None."""
        was = self.watched.get((route, reason))
        self.watched[route, reason] = message
        if (was is None) != (message is None):
            self.log("alert" if message else "resolved", route=route, reason=reason, message=message or was)

    def answered(self, model: str, pool: str, answered: Answered, is_mirror: bool = False) -> None:
        """Counts an answer. A mirror is work for the replica, but no caller's request."""
        if work := answered.work:
            labelled(self.fill, model).observe(work.pack_fill)
            labelled(self.tokens, model, "computed").inc(work.computed_tokens)
            labelled(self.tokens, model, "cache").inc(work.reused_tokens)
            self._queues[work.replica] = time.time(), pool, work.queued_tokens
        if is_mirror:
            return
        for phase, seconds in answered.seconds.items():
            labelled(self.latency, model, phase).observe(seconds)
        labelled(self.states, model).inc(len(answered.responses))
        for response in answered.responses:
            for kind in list_warnings(response):
                labelled(self.warnings, model, kind).inc()
            for answer in response["answers"].values():
                for kind in list_warnings(answer):
                    labelled(self.question_warnings, model, kind).inc()
                labelled(self.answers, model, _name_tier(answer)).inc()
                labelled(self.top, model, answer["type"]).observe(max(get_probabilities(answer).values()))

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
        samples = {
            (metric.name, sample.name, tuple(sample.labels.items())): sample.value
            for metric in self.registry.collect()
            for sample in metric.samples
        }
        copy = Figures(samples)
        copy.add(Figures({}, self.comparisons, self.watched, self._queues))
        return copy
