"""A replica that can no longer compute says so, and neither compiling nor merging holds up its requests."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from answers import save_checkpoint
from branchwise.loading.resolve import fetch_model
from branchwise.model.spec import EngineSettings
from branchwise.model.tree.engine import layers, runners
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise_serve.replica.scheduler import Scheduler
from branchwise_serve.replica.versions import Versions
from calling import REQUEST
from tiny import largest_gap, random_model, render


@pytest.fixture
def engine(backbone):
    return TreeEngine(random_model(backbone), EngineSettings(pack_tokens=600, cache_mb=0))


def submit(scheduler, engine, words=5):
    (rendered,) = render(engine.renderer, [REQUEST | {"state": "red " * words}])
    return asyncio.create_task(scheduler.submit(engine, [rendered]))


@pytest.mark.parametrize("words", [5, 2000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("error", "is_lasting"),
    [
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), True),
        (RuntimeError("Triton Error [CUDA]: device-side assert triggered"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), False),
        (torch.OutOfMemoryError("CUDA out of memory"), False),
        (ValueError("CUDA error, says a request"), False),
    ],
    ids=str,
)
def test_only_a_lasting_accelerator_error_fails_the_health_check(
    engine, monkeypatch, error, is_lasting, words
):
    def fail(*unused):
        raise error

    async def run():
        scheduler = Scheduler(600, 10**6, 600)
        with monkeypatch.context() as patch:
            patch.setattr(engine, "_pass", fail)
            ended = await asyncio.gather(
                *(submit(scheduler, engine, words) for _ in "abc"), return_exceptions=True
            )
        assert all(isinstance(outcome, Exception) for outcome in ended)
        if is_lasting:
            with pytest.raises(Exception, match="accelerator failed"):
                scheduler.check_health()
            with pytest.raises(Exception, match="accelerator failed"):
                await submit(scheduler, engine)
        else:
            scheduler.check_health()
            assert len((await submit(scheduler, engine)).scores) == 1
        assert scheduler.queued_tokens == 0

    asyncio.run(run())


def test_a_hung_pass_fails_the_health_check_and_frees_its_requests(engine, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(engine, "_pass", lambda *unused: has_begun.set() or may_end.wait())

    async def run():
        scheduler = Scheduler(600, 10**6, 600)
        running = submit(scheduler, engine)
        await asyncio.to_thread(has_begun.wait)
        waiting = submit(scheduler, engine)
        await asyncio.sleep(0)
        scheduler.check_health()
        monkeypatch.setattr("branchwise_serve.replica.model_thread.HUNG_SECONDS", 0)
        with pytest.raises(Exception, match="has not ended"):
            scheduler.check_health()
        for request in (running, waiting):
            with pytest.raises(Exception, match="has not ended"):
                await request

    try:
        asyncio.run(run())
    finally:
        may_end.set()


def test_requests_are_answered_rightly_all_through_a_compile_and_a_merge(backbone, tmp_path, monkeypatch):
    old, new = (fetch_model(save_checkpoint(tmp_path / f"{n}", backbone, seed=n)) for n in (1, 2))
    adapter = new.checkpoint.folder / "adapter" / "adapter_model.safetensors"
    save_file({name: -2 * weight for name, weight in load_file(adapter).items()}, adapter)
    during = []

    async def run():
        scheduler, loop = Scheduler(2048, 10**6, 600), asyncio.get_running_loop()
        versions = Versions(EngineSettings(cache_mb=0), scheduler)

        async def ask(uri):
            return (await submit(scheduler, versions.held[uri].engine)).scores[0]

        def after_a_request(work, uri):
            """If the work held the model's thread, the request would never end."""

            def wrapped(*arguments):
                during.append((uri, asyncio.run_coroutine_threadsafe(ask(uri), loop).result(30)))
                return work(*arguments)

            return wrapped

        await versions.add(old)
        monkeypatch.setattr(runners.Runner, "compile", after_a_request(lambda self: None, old.uri), False)
        await versions.add(new)
        expected = {uri: await ask(uri) for uri in (old.uri, new.uri)}
        monkeypatch.undo()
        monkeypatch.setattr(layers, "stacked", after_a_request(layers.stacked, new.uri))
        await versions.keep_only(lambda: {new.uri})
        return expected

    expected = asyncio.run(run())
    assert {uri for uri, _ in during} == expected.keys()
    assert max(largest_gap(logits, expected[uri]) for uri, logits in during) < 1e-5


def test_the_time_spent_on_a_new_shape_is_not_taken_for_the_replicas_speed(engine, monkeypatch):
    clock, run_pass = [0.0], runners.Runner.__call__

    def capturing(self, *arguments):
        clock[0] += 101
        self.graphs.setup_seconds = 100
        return run_pass(self, *arguments)

    monkeypatch.setattr(runners.Runner, "__call__", capturing)
    monkeypatch.setattr(
        "branchwise_serve.replica.scheduler.time", SimpleNamespace(monotonic=lambda: clock[0])
    )

    async def run():
        await submit(scheduler := Scheduler(600, None, 600), engine)
        return scheduler.capacity

    assert asyncio.run(run()) > 5000
