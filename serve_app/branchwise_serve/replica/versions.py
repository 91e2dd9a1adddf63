"""The versions that one replica holds. Each is loaded once, and adapters of one backbone share it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from branchwise.contract.requests import QuestionsDocument
from branchwise.errors import TokenLimitError
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import Engine
from branchwise.model.network import Network
from branchwise.model.rendering import Batch
from branchwise.model.spec import EngineSettings
from branchwise_serve.replica.loaded_version import LoadedVersion
from branchwise_serve.replica.scheduler import Scheduler

T = TypeVar("T")

_WARMING_REQUESTS = 32
_PROBES = {
    "noul": {"type": "noul", "instructions": "Is it ready?"},
    "choice": {"type": "choice", "instructions": "Which?", "criteria": {"ready": None, "not yet": None}},
    "score": {"type": "score", "instructions": "How ready?", "criteria": ["not", "fully"]},
}


async def in_a_brief_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Runs `work` on a thread that then ends.

    A thread that has used torch keeps a team of OpenMP threads, which slows every pass while it lives.
    """
    thread = ThreadPoolExecutor(1, thread_name_prefix="brief")
    try:
        return await asyncio.wrap_future(thread.submit(work, *arguments))
    finally:
        thread.shutdown(wait=False)


class Versions:
    """Loads a replica's versions, and lets one go once it is neither wanted nor in use."""

    def __init__(self, settings: EngineSettings, scheduler: Scheduler) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self.held: dict[str, LoadedVersion] = {}
        self._users: Counter[str] = Counter()
        self._one_change_at_a_time = asyncio.Lock()

    @contextmanager
    def using(self, key: str) -> Iterator[LoadedVersion]:
        self._users[key] += 1
        try:
            yield self.held[key]
        finally:
            self._users[key] -= 1

    async def add(self, model: ResolvedModel) -> None:
        """Loads, warms and probes a version. The others go on answering meanwhile."""
        async with self._one_change_at_a_time:
            if model.serving_key in self.held:
                return
            model = await in_a_brief_thread(model.fetched_here)
            network = await in_a_brief_thread(model.load_to_answer, self._settings.precision)
            engine = await in_a_brief_thread(self._engine, model, network)
            loaded = LoadedVersion(model, engine)
            try:
                await in_a_brief_thread(loaded.engine.warm_up, self._scheduler.model_thread.run_and_wait)
                await self._probe(loaded)
                await self._cache_its_questions(loaded)
            except BaseException:
                await self._scheduler.model_thread.run(loaded.engine.release)
                raise
            self.held[model.serving_key] = loaded

    def _engine(self, model: ResolvedModel, network: Network) -> Engine:
        alike = (held.engine for held in self.held.values() if held.model.weights_key == model.weights_key)
        siblings = (engine for engine in alike if engine.compute == network.compute)
        return model.build_engine(network, self._settings, next(siblings, None))

    async def _probe(self, loaded: LoadedVersion) -> None:
        """Answers two requests. The second, longer one gives the scheduler its first measure of speed."""
        for state in ("Warming up.", f"{time.time()}: a state of some length. " * 12):
            try:
                prepared = loaded.prepare(QuestionsDocument.model_validate({"questions": _PROBES}), [state])
            except TokenLimitError:  # a very short context
                continue
            outcome = await self._scheduler.submit(
                loaded.engine, prepared.rendered, is_probe=True, states=[state]
            )
            loaded.respond([(prepared, outcome.scores)])

    async def _cache_its_questions(self, loaded: LoadedVersion) -> None:
        """Asks the model's own questions, if requests share those.

        The queue counts their tokens, which then cost nothing. Until the scheduler has seen that, it would
        refuse a burst that takes a moment.
        """
        known = loaded.model.questions
        if not known.by_id:
            return
        await in_a_brief_thread(known.prepare_own)
        states = (f"Message {number} is here to warm the model up." for number in range(_WARMING_REQUESTS))
        try:
            first, *rest = map(loaded.engine.renderer.bind(known.own.redacted), states)
        except TokenLimitError:
            return
        if Batch([first]).count_new_tokens(rest[0]) < first.compute_tokens / 2:
            await self._scheduler.submit(loaded.engine, [first], is_probe=True)
            await asyncio.gather(
                *(self._scheduler.submit(loaded.engine, [rendered], is_probe=True) for rendered in rest)
            )

    async def keep_only(self, wanted: Callable[[], Container[str]]) -> None:
        """Lets the other versions go. A shared backbone is then optimised for one that remains."""
        async with self._one_change_at_a_time:
            kept = wanted()  # only now, since a version may have been added while this waited
            for key in [key for key in self.held if key not in kept]:
                if not self._users[key]:
                    engine = self.held.pop(key).engine
                    await self._scheduler.model_thread.run(engine.release)
            engines = [loaded.engine for loaded in self.held.values()]
            for loaded in self.held.values():
                if loaded.engine.should_own_backbone(engines):
                    await in_a_brief_thread(self._give_backbone, loaded)

    def _give_backbone(self, loaded: LoadedVersion) -> None:
        network = loaded.model.load(self._settings.precision)
        loaded.engine.own_backbone(network, self._scheduler.model_thread.run_and_wait)
