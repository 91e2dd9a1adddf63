"""Calling an endpoint, and the results of the commands that do."""

import json
import logging
import os
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from branchwise.contract.results import ModelResult, Result
from branchwise.errors import BranchwiseError, InputError
from branchwise.remote.trust import explain_distrust

KEY_VARIABLE = "BRANCHWISE_API_KEY"

logger = logging.getLogger(__name__)


class Deployment(Result):
    """An endpoint that has been deployed, and the versions that it serves."""

    url: str
    """The endpoint's address."""
    models: list[str]
    """The models that it serves."""


class CanaryReport(ModelResult):
    """An alias's holder, and how the canary beside it compares, if there is one."""

    canary: dict[str, Any] | None
    """The trial, if there is one: its `disagreement` with the alias's holder, and the requests, errors,
    refusals and latency of the `candidate` and the `holder`."""


@dataclass(frozen=True)
class RateTrial:
    """How an endpoint did at one rate of requests a second."""

    rate: float
    """The requests a second that were tried."""
    sent: int
    """The number of requests sent."""
    failed: int
    """The number that got no answer."""
    p50_ms: float | None
    """The median latency."""
    latency_ms: float | None
    """The latency at the target's percentile."""
    holds: bool
    """Whether the latency met the target, with at most 1% failing."""


class Benchmark(Result):
    """The rate that an endpoint holds at a latency target, and the trials that found it."""

    rate: float
    """The highest rate that held."""
    latency_ms: float
    """The target latency."""
    percentile: float
    """The percentile that had to meet it."""
    trials: list[RateTrial]
    """Each rate that was tried."""


def call(url: str, body: str | None = None, key: str | None = None) -> Any:
    request = urllib.request.Request(
        url, body.encode() if body else None, {"Content-Type": "application/json"}
    )
    key = key or os.environ.get(KEY_VARIABLE)
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=60) as response:
            return json.load(response)
    except (OSError, ValueError) as error:
        if distrust := explain_distrust(error):
            raise BranchwiseError(f"{url} was not called. {distrust}.") from None
        mend = f" Set {KEY_VARIABLE}." if getattr(error, "code", None) == 401 else ""
        raise BranchwiseError(f"{url} gave no answer: {error}.{mend}") from None


def canary_report(url: str, label: str) -> CanaryReport:
    """Returns how the canary beside NAME@ALIAS is doing. The endpoint's alerts are logged."""
    status = call(f"{url}/status")
    route = next((route for route in status["models"] if route["name"] == label), None)
    if route is None:
        raise InputError(f"{url} does not follow models:/{label}.")
    for alert in status["alerts"]:
        logger.warning("Alert: %s", alert["message"])
    return CanaryReport(model=route["model"], canary=route["canary"])
