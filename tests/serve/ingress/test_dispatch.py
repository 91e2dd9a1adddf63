"""From the dispatcher to the replicas, over real links. The models are stand-ins that fail on demand."""

import asyncio
import json
import pickle
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from ray.serve.exceptions import DeploymentUnavailableError

from branchwise import Request
from branchwise.artifacts.ref import FolderRef
from branchwise.decision.batch import REASONS
from branchwise.formats.takeover import Takeover
from branchwise.loading.resolve import fetch_model
from branchwise.registry.aliases import Canary
from branchwise_serve.control.routes import Route
from branchwise_serve.ingress.dispatch import Dispatcher, Routed
from branchwise_serve.ingress.pool import Pool
from branchwise_serve.ingress.refusal import Refusal
from branchwise_serve.ingress.words import WordsTiers
from branchwise_serve.link import Link
from branchwise_serve.messages import QUEUE_FULL, Answered, BrokenReplica, Refused, Work
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.ray.replica import wake_pool
from branchwise_serve.replica.link_server import LinkServer
from branchwise_serve.shared_state import ReplicaMember
from calling import REQUEST
from written import decided, response

RESPONSE = response(Request(**REQUEST).questions) | {"x_warnings": [{"type": "script", "message": ""}]}
ANSWERED = Answered([RESPONSE], {"queue": 0.1}, Work("one", 1, 0.5, 9, 0, 0))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def answers(job):
    return ANSWERED


class Endpoint:
    def __init__(self, backbone, log):
        self.route = Route(fetch_model(f"base:{backbone}"), "pool")
        self.monitor = Monitor(log)
        self.handle = SimpleNamespace(wake=SimpleNamespace(remote=None))
        self.pool = Pool(partial(wake_pool, self.handle), 8192)
        self.pools = {"pool": self.pool}
        view = SimpleNamespace(using=nullcontext, words=WordsTiers(self.monitor, lambda: 0))
        self.dispatcher = Dispatcher(self.pools, view, self.monitor)

    async def add_replica(self, name, decide, queue=lambda: (0, 1)):
        server = LinkServer(decide, queue, 8192)
        port = await server.listen("127.0.0.1")
        self.pool.connect_to([ReplicaMember(name, "127.0.0.1", "pool", port, server.secret)])
        await until(lambda: name in [replica.id for replica in self.pool.replicas])
        return server

    async def status(self, size=10, state="a box"):
        request = Request(**REQUEST | {"state": state})
        try:
            await self.dispatcher.answer(Routed(request, [state], size, time.monotonic(), None, self.route))
        except Refusal as refusal:
            return refusal.status
        return 200

    def total(self, name):
        families = self.monitor.registry.collect()
        return sum(
            one.value for family in families for one in family.samples if one.name == f"branchwise_{name}"
        )


@pytest.fixture
def endpoint(backbone, tmp_path):
    return Endpoint(backbone, tmp_path / "log")


@pytest.mark.parametrize("is_shadow", [True, False])
@pytest.mark.parametrize(
    ("reply", "errors"), [(ANSWERED, 0), (ValueError("broken"), 1), (Refused("max_tokens_exceeded", ""), 0)]
)
def test_a_canarys_failure_is_told_and_a_mirror_is_no_callers_request(
    endpoint, tmp_path, is_shadow, reply, errors
):
    holder = endpoint.route.model
    tried = replace(holder, ref=FolderRef("new"), name="new")
    endpoint.route = Route(holder, "pool", "champion", Canary(version=2, share=1, is_shadow=is_shadow), tried)

    async def decide(job):
        if job.model == "new" and isinstance(reply, Exception):
            raise reply
        return reply if job.model == "new" else ANSWERED

    async def run():
        await endpoint.add_replica("one", decide)
        assert await endpoint.status() == 200
        await asyncio.gather(*endpoint.dispatcher._mirrors)

    asyncio.run(run())
    assert (endpoint.total("canary_errors_total"), endpoint.total("guard_warnings_total")) == (errors, 1)
    causes = [json.loads(line)["cause"] for line in (tmp_path / "log").read_text().splitlines()]
    assert causes == ["ValueError('broken')"] * errors


def test_a_crowded_replica_reports_its_capacity_and_the_ingress_refuses_the_rest(endpoint, monkeypatch):
    monkeypatch.setattr("branchwise_serve.ingress.pool.CAPACITY_SECONDS", 600)
    queue, may_end = [], asyncio.Event()

    async def decide(job):
        if job.size == 100:
            queue.append(job)
            await may_end.wait()
            queue.pop()
        return ANSWERED

    async def run():
        await endpoint.add_replica("one", decide, queue=lambda: (10 * len(queue), 160))
        early = [asyncio.create_task(endpoint.status(100)) for _ in range(10)]
        await until(lambda: len(queue) == 10)
        assert await endpoint.status(1) == 200
        late = [asyncio.create_task(endpoint.status(100)) for _ in range(10)]
        await until(lambda: len(queue) == 15)
        assert endpoint.pool.refuses(1)
        assert (await endpoint.status(1), await endpoint.status(10**6)) == (529, 200)
        may_end.set()
        assert await asyncio.gather(*early, *late) == [200] * 15 + [529] * 5
        assert await endpoint.status(1) == 200

    asyncio.run(run())


def test_a_queue_that_cached_long_states_half_fill_still_takes_short_ones(endpoint):
    async def run():
        await endpoint.add_replica("one", answers, queue=lambda: (5000, 10_000))
        assert await endpoint.status(10**6) == 200
        assert await asyncio.gather(*(endpoint.status(100) for _ in range(50))) == [200] * 50

    asyncio.run(run())


@pytest.mark.parametrize("fault", ["is full", "is broken", "dies"])
def test_another_replica_answers_for_one_that_cannot(endpoint, fault):
    asked = []

    async def run():
        async def faulty(job):
            asked.append(job)
            if fault == "dies":
                next(iter(server._links)).close()
            return QUEUE_FULL if fault == "is full" else BrokenReplica()

        server = await endpoint.add_replica("faulty", faulty)
        await endpoint.add_replica("well", answers)
        assert [await endpoint.status(state=str(number)) for number in range(20)] == [200] * 20

    asyncio.run(run())
    assert asked
    if fault != "is full":
        assert (len(asked), endpoint.total("retries_total")) == (1, 1)


def test_a_draining_replica_answers_what_it_has_and_gets_no_more(endpoint):
    asked, may_end = [], asyncio.Event()

    async def slow(job):
        asked.append(job)
        await may_end.wait()
        return ANSWERED

    async def run():
        server = await endpoint.add_replica("leaving", slow)
        in_flight = asyncio.create_task(endpoint.status())
        await until(lambda: asked)
        draining = asyncio.create_task(server.drain())
        await endpoint.add_replica("staying", answers)
        await until(lambda: len(endpoint.pool.replicas) == 1)
        assert (await endpoint.status(), draining.done()) == (200, False)
        may_end.set()
        assert await in_flight == 200
        await until(draining.done)

    asyncio.run(run())
    assert (len(asked), endpoint.total("retries_total")) == (1, 0)


def test_a_replica_drops_a_request_whose_caller_has_gone(endpoint):
    events = []

    async def forever(job):
        events.append("began")
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        events.append("dropped")

    async def run():
        await endpoint.add_replica("one", forever)
        request = asyncio.create_task(endpoint.status())
        await until(lambda: events)
        request.cancel()
        await until(lambda: events == ["began", "dropped"])
        assert endpoint.pool.replicas[0].load == 0

    asyncio.run(run())


@pytest.mark.parametrize(("outcome", "status"), [("starts", 200), ("has failed", 503), ("stops", 503)])
def test_requests_to_an_empty_pool_wake_it_once_and_only_so_many_wait(endpoint, monkeypatch, outcome, status):
    monkeypatch.setattr("branchwise_serve.ingress.pool.MAX_WAITING", 3)
    calls = []

    async def wake():
        calls.append(outcome)
        if outcome == "has failed":
            raise DeploymentUnavailableError("pool")
        if outcome == "starts":
            await endpoint.add_replica("one", answers)
        else:
            endpoint.pool.stop_waiting()
        await asyncio.Future()

    async def run():
        endpoint.handle.wake.remote = wake
        return await asyncio.gather(*(endpoint.status() for _ in range(4)))

    assert (asyncio.run(run()), len(calls)) == ([status] * 3 + [529], 1)


def test_a_replica_reads_nothing_from_a_caller_without_its_secret():
    asked = []

    async def decide(job):
        asked.append(job)

    async def run():
        server = LinkServer(decide, lambda: (0, 1), 8192)
        port = await server.listen("127.0.0.1")
        assert await Link.dial("127.0.0.1", port, bytes(32)) is None
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        message = pickle.dumps([(0, "a request")])
        writer.write(bytes(32) + len(message).to_bytes(8) + message)
        assert await reader.read() == b""
        assert await Link.dial("127.0.0.1", port, server.secret)

    asyncio.run(run())
    assert not asked


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("answer", "answered"),
        (QUEUE_FULL, "queue_full"),
        (ValueError("broken"), "internal_error"),
        (None, "unavailable"),
    ],
)
def test_only_the_doubtful_questions_go_to_the_larger_pool_and_its_faults_fail_no_request(
    endpoint, reply, outcome
):
    small = endpoint.route.model
    larger = replace(small, ref=FolderRef("larger"), name="larger")
    endpoint.route = Route(small, "pool", larger_pool="larger", larger={small.uri: larger})
    woken, asked = [], []

    def answered(model, questions):
        return replace(ANSWERED, decisions=decided(questions, model=model)[1], read_states=["a box"])

    async def by_the_small(job):
        own = answered("small", job.request.questions)
        reasons = ["unsure" if name == "round" else None for name in job.request.questions]
        own.decisions.reasons_NQ = np.array([list(map(REASONS.index, reasons))])
        return own

    async def by_the_larger(job):
        asked.extend(job.request.questions)
        if isinstance(reply, Exception):
            raise reply
        return answered("larger", job.request.questions) if reply == "answer" else reply

    async def wake():
        woken.append(True)

    async def run():
        await endpoint.add_replica("one", by_the_small)
        endpoint.pool = endpoint.pools["larger"] = Pool(wake, 8192)
        if reply:
            await endpoint.add_replica("two", by_the_larger)
        routed = Routed(Request(**REQUEST), ["a box"], 10, time.monotonic(), None, endpoint.route)
        _, result = await endpoint.dispatcher.answer(routed)
        await until(lambda: reply or woken)
        return result.responses[0]["answers"]

    answers = asyncio.run(run())
    assert asked == ["round"] * bool(reply) and "x_action" not in answers["colour"]
    if reply == "answer":
        assert (answers["round"]["x_model"], answers["round"]["x_escalated"]) == ("larger", "unsure")
    else:
        assert (answers["round"]["x_warnings"][0]["type"], answers["round"]["x_action"]) == (
            "escalation_failed",
            "review",
        )
    labels = {"model": small.name, "reason": "unsure", "outcome": outcome}
    assert endpoint.monitor.registry.get_sample_value("branchwise_escalations_total", labels) == 1


@pytest.mark.parametrize(("takeover", "keys"), [(Takeover(), ("b", "a")), (None, ("a", "b"))])
def test_an_explanation_gives_the_larger_model_the_state_in_the_form_that_it_answered(
    endpoint, takeover, keys
):
    base = endpoint.route.model
    small = base.with_manifest(
        takeover=takeover, spec=base.manifest.spec.model_copy(update={"key_order": ["a", "b"]})
    )
    larger = replace(base, ref=FolderRef("larger"), name="larger")
    route = Route(small, "pool", larger={small.uri: larger})
    state = {"b": "a red box", "a": "a round lid"}
    escalated = {"answers": {"round": RESPONSE["answers"]["round"] | {"x_escalated": "unsure"}}}
    seen = set()

    async def decide(job):
        seen.update((job.model, tuple(variant)) for variant in job.states if len(variant) == 2)
        return Answered([RESPONSE] * len(job.states), {})

    async def run():
        await endpoint.add_replica("one", decide)
        routed = Routed(Request(**REQUEST), [state], 10, time.monotonic(), None, route)
        await endpoint.dispatcher.explain(routed, small, [escalated])

    asyncio.run(run())
    assert seen == {("larger", keys)}
