"""What a canary leaves in the log and the metrics. The replicas are stand-ins that fail on demand."""

import asyncio
import json
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from branchwise import Request
from branchwise.artifacts.ref import FolderRef
from branchwise.lifecycle.resolve import fetch_model
from branchwise.registry.aliases import Canary
from branchwise_serve.control.canary import Comparison
from branchwise_serve.control.routes import Route
from branchwise_serve.ingress.body import Refusal
from branchwise_serve.ingress.dispatch import Dispatcher
from branchwise_serve.messages import QUEUE_FULL, Answered, Refused
from branchwise_serve.observability.metrics import Monitor
from calling import REQUEST

ANSWERED = Answered(
    "{}", ["red"], [("choice", 0.9)], ["script"], [], 9, {"queue": 0.1}, 1, 0.5, 9, 0, "one", 0
)


@pytest.mark.parametrize("is_shadow", [True, False])
@pytest.mark.parametrize(
    ("reply", "errors"), [(ANSWERED, 0), (ValueError("broken"), 1), (Refused("max_tokens_exceeded", ""), 0)]
)
def test_a_canarys_failure_is_told_and_a_mirror_is_no_callers_request(
    backbone, tmp_path, is_shadow, reply, errors
):
    holder, monitor = fetch_model(f"base:{backbone}"), Monitor(tmp_path / "log")
    trial, tried = (
        Canary(version=2, share=1, is_shadow=is_shadow),
        replace(holder, ref=FolderRef("new"), name="new"),
    )

    async def decide(job):
        if job.model == "new" and isinstance(reply, Exception):
            raise reply
        return reply if job.model == "new" else ANSWERED

    async def ask():
        pools = {"pool": SimpleNamespace(decide=SimpleNamespace(remote=decide))}
        dispatcher = Dispatcher(
            pools, SimpleNamespace(using=nullcontext, comparisons=defaultdict(Comparison)), monitor, 2048
        )
        await dispatcher.answer(Route(holder, "pool", "champion", trial, tried), Request(**REQUEST), 10)
        await asyncio.gather(*dispatcher._mirrors)

    def total(name):
        return sum(
            own.value for family in monitor.registry.collect() for own in family.samples if own.name == name
        )

    asyncio.run(ask())
    assert (total("branchwise_canary_errors_total"), total("branchwise_guard_warnings_total")) == (errors, 1)
    assert [json.loads(line)["cause"] for line in (tmp_path / "log").open()] == [
        "ValueError('broken')"
    ] * errors


def test_while_a_queue_is_full_the_ingress_refuses_by_itself_until_an_answer_comes(
    backbone, tmp_path, monkeypatch
):
    monkeypatch.setattr("branchwise_serve.ingress.dispatch.FULL_SECONDS", 600)
    route, sizes = Route(fetch_model(f"base:{backbone}"), "pool"), []

    async def decide(job):
        sizes.append(job.size)
        return {9: Refused("queue_full", "For large ones."), 10: QUEUE_FULL}.get(job.size, ANSWERED)

    async def statuses():
        pools = {"pool": SimpleNamespace(decide=SimpleNamespace(remote=decide))}
        dispatcher = Dispatcher(pools, SimpleNamespace(using=nullcontext), Monitor(tmp_path / "log"), 2048)
        for size in (9, 10, 11, 10**6, 12):
            try:
                await dispatcher.answer(route, Request(**REQUEST), size)
                yield 200
            except Refusal as refusal:
                yield refusal.status

    async def collect():
        return [status async for status in statuses()]

    assert (asyncio.run(collect()), sizes) == ([529, 529, 529, 200, 200], [9, 10, 10**6, 12])
