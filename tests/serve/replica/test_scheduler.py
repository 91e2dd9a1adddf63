import asyncio
import time

import pytest

from answers import save_checkpoint
from branchwise.loading.resolve import fetch_model
from branchwise.model.spec import EngineSettings
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise_serve.replica.scheduler import Expired, QueueFull, Scheduler
from branchwise_serve.replica.versions import Versions
from tiny import largest_gap, random_model, render

PACK = 600
NOUL = {"q": {"type": "noul", "instructions": "red"}}


@pytest.fixture
def engine(backbone):
    return TreeEngine(random_model(backbone), EngineSettings(pack_tokens=PACK, cache_mb=0))


def asked(engine, *lengths):
    states = (f"{chr(65 + n % 26)}{chr(65 + n // 26)}" + " red" * words for n, words in enumerate(lengths))
    return render(engine.renderer, [{"state": state, "questions": NOUL} for state in states])


def submit_all(engine, requests, cancel=(), queue_tokens=10**6, seconds=600):
    """Each one's outcome, and the order in which they ended."""
    scheduler, ended = Scheduler(PACK, queue_tokens, seconds), []

    async def run():
        tasks = [asyncio.create_task(scheduler.submit(engine, [request])) for request in requests]
        for number, task in enumerate(tasks):
            task.add_done_callback(lambda _, number=number: ended.append(number))
        await asyncio.sleep(0)
        for index in cancel:
            tasks[index].cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        await scheduler._draining
        return outcomes

    outcomes = asyncio.run(run())
    assert scheduler.queued_tokens == 0
    return outcomes, ended


def before_each_pass(engine, monkeypatch, hook):
    real = engine._pass
    monkeypatch.setattr(engine, "_pass", lambda segments, *others: hook(segments) or real(segments, *others))


def assert_right(engine, requests, outcomes):
    alone = [engine.logits([request])[0][0] for request in requests]
    assert largest_gap([outcome.scores[0][0] for outcome in outcomes], alone) < 1e-5


def test_waiting_requests_fill_passes_up_to_the_budget_in_order(engine):
    outcomes, ended = submit_all(engine, requests := asked(engine, *[170] * 7))
    assert [outcome.pack_requests for outcome in outcomes] == [3, 3, 3, 3, 3, 3, 1]
    assert ended == [*range(7)]
    assert_right(engine, requests, outcomes)


def test_a_large_request_and_small_ones_take_turns(engine):
    outcomes, ended = submit_all(engine, requests := asked(engine, 3000, *[400] * 12))
    assert ended.index(0) == outcomes[0].passes == 6
    assert_right(engine, requests, outcomes)


def test_a_failing_request_spares_its_pack_mates(engine, monkeypatch):
    requests = asked(engine, *[9] * 7)
    poisoned = next(requests[2].paths).key
    before_each_pass(engine, monkeypatch, lambda segments: any(s.key == poisoned for s in segments) and 1 / 0)
    outcomes, _ = submit_all(engine, requests)
    assert [isinstance(outcome, ZeroDivisionError) for outcome in outcomes] == [n == 2 for n in range(7)]


def test_out_of_memory_a_pack_is_split_and_so_is_a_lone_request(engine, monkeypatch):
    def at_most_300(segments):
        if sum(len(segment.tokens) for segment in segments) > 300:
            raise MemoryError

    with monkeypatch.context() as patch:
        before_each_pass(engine, patch, at_most_300)
        outcomes, _ = submit_all(engine, requests := asked(engine, 100, 100, 100, 100, 550, 2000))
    assert [outcome.pack_requests for outcome in outcomes] == [2, 2, 2, 2, 1, 1]
    assert_right(engine, requests, outcomes)


def test_cancelled_and_expired_requests_are_not_computed(engine, monkeypatch):
    outcomes, _ = submit_all(engine, asked(engine, 9, 9, 9, 3000), cancel=[1, 3])
    assert outcomes[0].pack_requests == 2
    before_each_pass(engine, monkeypatch, lambda _: time.sleep(1.5))
    outcomes, _ = submit_all(engine, asked(engine, 400, 400, 3000), seconds=1)
    assert [isinstance(outcome, Expired) for outcome in outcomes] == [False, True, True]
    assert engine.tokens_computed < 500


def test_a_full_queue_refuses_at_once_and_a_large_request_does_not_fill_it(engine):
    outcomes, ended = submit_all(engine, asked(engine, 3000, 3000, 300, 300, 300), queue_tokens=500)
    assert [isinstance(outcome, QueueFull) for outcome in outcomes] == [False, True, False, False, True]
    assert ended[:2] == [1, 4]


def test_versions_share_a_backbone_and_the_last_one_left_is_merged(backbone, tmp_path):
    old, new = (fetch_model(save_checkpoint(tmp_path / str(seed), backbone, seed=seed)) for seed in (0, 1))

    async def run():
        versions = Versions(EngineSettings(), Scheduler(2048, None, 8))
        for model in (old, new, old):
            await versions.add(model)
        first, second = (versions.held[model.uri].engine for model in (old, new))
        assert first.shared is second.shared
        with versions.using(old.uri):
            await versions.keep_only(lambda: {new.uri})
        assert first.shared.merged is first.adapter
        await versions.keep_only(lambda: {new.uri})
        assert (list(versions.held), second.shared.merged) == ([new.uri], second.adapter)

    asyncio.run(run())


@pytest.mark.parametrize(("tokens_a_second", "expected"), [(0, 2048), (10, 256), (300, 600), (50_000, 2048)])
def test_a_large_requests_pass_is_short_beside_the_time_that_small_ones_may_wait(tokens_a_second, expected):
    (scheduler := Scheduler(2048, None, 8)).note_speed(tokens_a_second, 1)
    assert scheduler.large_pass_tokens(TreeEngine) == expected
