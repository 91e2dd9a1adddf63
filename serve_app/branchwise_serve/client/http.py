"""Calling an endpoint, and the results of the commands that do."""

import json
import logging
import os
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from branchwise.errors import BranchwiseError, InputError
from branchwise.lifecycle.results import ModelResult, Result

KEY_VARIABLE = "BRANCHWISE_API_KEY"

logger = logging.getLogger(__name__)


def call(url: str, body: str | None = None, key: str | None = None) -> Any:
    request = urllib.request.Request(
        url, body.encode() if body else None, {"Content-Type": "application/json"}
    )
    if key := key or os.environ.get(KEY_VARIABLE):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=60
        ) as response:
            return json.load(response)
    except (OSError, ValueError) as error:
        mend = f" Set {KEY_VARIABLE}." if getattr(error, "code", None) == 401 else ""
        raise BranchwiseError(f"{url} gave no answer: {error}.{mend}") from None


class Deployment(Result):
    url: str
    models: list[str]


class CanaryReport(ModelResult):
    canary: dict[str, Any] | None


@dataclass(frozen=True)
class RateTrial:
    rate: float
    sent: int
    failed: int
    p50_ms: float | None
    latency_ms: float | None
    """At the target's percentile."""
    holds: bool


class Benchmark(Result):
    rate: float
    """The highest that held."""
    latency_ms: float
    percentile: float
    trials: list[RateTrial]


def canary_report(url: str, label: str) -> CanaryReport:
    """How the canary beside NAME@ALIAS is doing. The endpoint's alerts are logged."""
    status = call(f"{url}/status")
    route = next((route for route in status["models"] if route["name"] == label), None)
    if route is None:
        raise InputError(f"{url} does not follow models:/{label}.")
    for alert in status["alerts"]:
        logger.warning("Alert: %s", alert["message"])
    return CanaryReport(model=route["model"], canary=route["canary"])
