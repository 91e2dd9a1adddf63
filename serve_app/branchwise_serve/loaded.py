"""The versions that one replica holds. Each is loaded once, and adapters of one backbone share it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from branchwise.contract.requests import Request
from branchwise.decider import respond
from branchwise.errors import TokenLimitError
from branchwise.locate import Located
from branchwise.model.engine import Engine
from branchwise.model.network import DecisionModel
from branchwise.model.shared import merged_backbone
from branchwise.model.spec import EngineSettings
from branchwise_serve.scheduler import Scheduler

Result = TypeVar("Result")

_PROBES = {
    "noul": {"type": "noul", "instructions": "Is it ready?"},
    "choice": {"type": "choice", "instructions": "Which?", "criteria": {"ready": None, "not yet": None}},
    "score": {"type": "score", "instructions": "How ready?", "criteria": ["not", "fully"]},
}


@dataclass(frozen=True)
class Loaded:
    model: Located
    engine: Engine


async def in_a_brief_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """A thread that has used torch keeps a team of OpenMP threads, which slows every pass while it lives."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="brief")
    try:
        return await asyncio.wrap_future(thread.submit(work, *arguments))
    finally:
        thread.shutdown(wait=False)


def _backbone_of(model: Located) -> str:
    spec = model.manifest.spec
    return (
        model.uri if model.manifest.has_full_weights else spec.model_dump_json(include={"backbone", "limits"})
    )


class Versions:
    def __init__(self, settings: EngineSettings, scheduler: Scheduler) -> None:
        self._settings, self._scheduler = settings, scheduler
        self.held: dict[str, Loaded] = {}
        self._users = Counter[str]()
        self._one_change_at_a_time = asyncio.Lock()

    @contextmanager
    def using(self, uri: str) -> Iterator[Loaded]:
        self._users[uri] += 1
        try:
            yield self.held[uri]
        finally:
            self._users[uri] -= 1

    async def add(self, model: Located) -> None:
        """Loads, warms and probes it. The others go on answering meanwhile."""
        async with self._one_change_at_a_time:
            if model.uri in self.held:
                return
            network = await in_a_brief_thread(model.load, self._settings.precision)
            loaded = Loaded(model, await in_a_brief_thread(self._engine, model, network))
            try:
                await in_a_brief_thread(loaded.engine.warm_up, self._scheduler.wait_between_passes)
                await self._probe(loaded)
            except BaseException:
                await self._scheduler.between_passes(loaded.engine.shared.forget, loaded.engine.adapter)
                raise
            self.held[model.uri] = loaded

    def _engine(self, model: Located, network: DecisionModel) -> Engine:
        siblings = (own for own in self.held.values() if _backbone_of(own.model) == _backbone_of(model))
        return Engine(network, self._settings, next((own.engine.shared for own in siblings), None))

    async def _probe(self, loaded: Loaded) -> None:
        """The second, longer state gives the scheduler its first measure of speed."""
        for state in ("Warming up.", f"{time.time()}: a state of some length. " * 12):
            request = Request.model_validate({"state": state, "questions": _PROBES})
            try:
                rendered = loaded.engine.renderer.render(request)
            except TokenLimitError:  # a very short context
                continue
            outcome = await self._scheduler.submit(loaded.engine, rendered, is_probe=True)
            respond(loaded.model, request, rendered, outcome.logits)

    async def keep_only(self, wanted: Callable[[], Container[str]]) -> None:
        """Where the merged adapter has gone, one that remains takes its place."""
        async with self._one_change_at_a_time:
            kept = wanted()  # only now, since a version may have been added while this waited
            for uri in [uri for uri in self.held if uri not in kept]:
                if not self._users[uri]:
                    engine = self.held.pop(uri).engine
                    await self._scheduler.between_passes(engine.shared.forget, engine.adapter)
            for loaded in self.held.values():
                engine = loaded.engine
                is_in_use = any(own.engine.adapter is engine.shared.merged for own in self.held.values())
                if engine.shared.merges and not is_in_use:
                    await in_a_brief_thread(self._merge, loaded)

    def _merge(self, loaded: Loaded) -> None:
        engine, between_passes = loaded.engine, self._scheduler.wait_between_passes
        backbone = merged_backbone(loaded.model.load(self._settings.precision))
        engine.shared.merge(engine.adapter, backbone, between_passes)
        engine.warm_up(between_passes)
