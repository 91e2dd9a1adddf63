"""Filling forward passes with whatever requests are waiting. It knows neither HTTP nor Ray.

Small requests share passes in their order of arrival. A large one, whose new tokens overflow a pack, runs a
pass at a time, taking turns with the small ones. A batch of states is one request.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from branchwise.model.engine import Engine, Passes
from branchwise.model.rendering import Batch, Rendered
from branchwise.model.scores import Scores
from branchwise_serve.replica.model_thread import Broken, ModelThread, is_out_of_memory

# In the measure of speed, each second, or each longer pack, counts for this much less than the next.
_SPEED_MEMORY = 0.8
# A mirrored request is welcome only while the queue is this empty.
_MIRROR_CAPACITY = 0.25

_NO_SCORES = Scores.join([])


class QueueFull(Exception):
    """The queue cannot take the request."""


class LargeQueueFull(QueueFull):
    """The queue for large requests is full. The one for small requests may not be."""


class Expired(Exception):
    """The request waited too long for its first pass."""


@dataclass
class Computed:
    """A request's scores, with the work of the pack that it ran in."""

    started: float
    scores: Scores = _NO_SCORES
    pack_requests: int = 1
    passes: int = 0
    computed_tokens: int = 0
    reused_tokens: int = 0
    """These two are of the whole pack."""


@dataclass(eq=False)
class _Waiting:
    engine: Engine
    rendered: Sequence[Rendered]
    states: Sequence[Any]
    tokens: int
    """What it computes alone, with nothing cached."""
    outcome: asyncio.Future[Computed]
    expiry: asyncio.TimerHandle | None = None
    pass_tokens: int | None = None
    """Set once it has run out of memory alone."""

    def stop_the_clock(self) -> None:
        if self.expiry:
            self.expiry.cancel()

    def end(self, result: Computed | Exception) -> None:
        if self.outcome.done():
            return
        if isinstance(result, Exception):
            self.outcome.set_exception(result)
        else:
            self.outcome.set_result(result)


class Scheduler:
    """Queues a replica's requests, within a budget of tokens, and runs them in packs."""

    def __init__(self, pack_tokens: int, queue_tokens: int | None, queue_seconds: float) -> None:
        self._pack_tokens = pack_tokens
        self._queue_tokens = queue_tokens
        self._queue_seconds = queue_seconds
        self._small: deque[_Waiting] = deque()
        self._large: deque[_Waiting] = deque()
        self._running: tuple[_Waiting, Passes, Computed] | None = None
        self._tokens = {"small": 0, "large": 0}
        self._recent_tokens = 0.0
        self._recent_seconds = 0.0
        self._draining: asyncio.Task[None] | None = None
        # Off the event loop, or nothing could queue during a pass.
        self.model_thread = ModelThread()
        self._unanswered: set[_Waiting] = set()

    @property
    def queued_tokens(self) -> int:
        """The tokens of every request that is not yet answered."""
        return sum(self._tokens.values())

    @property
    def capacity(self) -> int:
        return self._queue_tokens or max(self._pack_tokens, self._estimate_tokens(self._queue_seconds / 2))

    def small_queue(self) -> tuple[int, int]:
        """Returns the tokens in the queue for small requests, and the most that it holds."""
        return self._tokens["small"], self.capacity

    def large_pass_tokens(self, engine: Engine) -> int:
        """Returns the size of a large request's passes.

        On a slow device a whole pack would outlast the small requests that wait for it.
        """
        tokens = self._estimate_tokens(self._queue_seconds / 4) or self._pack_tokens
        return min(self._pack_tokens, max(engine.min_pass_tokens, tokens))

    def _estimate_tokens(self, seconds: float) -> int:
        return int(seconds * self._recent_tokens / self._recent_seconds) if self._recent_seconds else 0

    def note_speed(self, tokens: int, seconds: float) -> None:
        kept = _SPEED_MEMORY ** min(1, seconds)
        self._recent_tokens = kept * self._recent_tokens + tokens
        self._recent_seconds = kept * self._recent_seconds + seconds

    def check_health(self) -> None:
        try:
            self.model_thread.check()
        except Broken as error:
            for waiting in self._unanswered:  # a hung pass would never end them
                waiting.end(error)
            raise
        if self._draining and self._draining.done():
            self._draining.result()

    @contextmanager
    def reserve(self, tokens: int, is_large: bool, is_mirror: bool = False) -> Iterator[None]:
        """Holds capacity in a queue. Large requests have their own, so they never shut small ones out."""
        queue = "large" if is_large else "small"
        ahead = self._tokens[queue]
        if is_mirror and self.queued_tokens >= _MIRROR_CAPACITY * self.capacity:
            raise QueueFull
        if is_large and self._running:
            ahead -= self._running[0].tokens
        if ahead >= self.capacity:
            raise LargeQueueFull if is_large else QueueFull
        self._tokens[queue] += tokens
        try:
            yield
        finally:
            self._tokens[queue] -= tokens

    def _is_large(self, waiting: _Waiting) -> bool:
        if waiting.tokens <= self._pack_tokens:
            return False
        return Batch(waiting.rendered, waiting.engine.cache).tokens > self._pack_tokens

    async def submit(
        self,
        engine: Engine,
        rendered: Sequence[Rendered],
        is_mirror: bool = False,
        is_probe: bool = False,
        waited: float = 0,
        states: Sequence[Any] = (),
    ) -> Computed:
        """Runs a request. A probe is never refused and never expires, so a rollout works under any load."""
        self.model_thread.check()
        loop = asyncio.get_running_loop()
        tokens = rendered[0].compute_tokens if len(rendered) == 1 else Batch(rendered).tokens
        waiting = _Waiting(engine, rendered, states or [""] * len(rendered), tokens, loop.create_future())
        is_large = self._is_large(waiting)
        with nullcontext() if is_probe else self.reserve(tokens, is_large, is_mirror):
            queue = self._large if is_large else self._small
            queue.append(waiting)
            if not is_probe:
                waiting.expiry = loop.call_later(self._queue_seconds - waited, waiting.end, Expired())
            if self._draining is None or self._draining.done():
                self._draining = asyncio.create_task(self._drain())
            self._unanswered.add(waiting)
            try:
                return await waiting.outcome
            finally:
                self._unanswered.remove(waiting)
                waiting.stop_the_clock()

    async def _drain(self) -> None:
        while self._small or self._large or self._running:
            if pack := self._next_pack():
                await self._run(pack)
            await self._advance_the_large_one()

    def _next_pack(self) -> list[_Waiting]:
        self._small = deque(waiting for waiting in self._small if not waiting.outcome.done())
        while self._small and self._is_large(self._small[0]):  # its state has left the cache
            self._large.append(self._small.popleft())
        if not self._small:
            return []
        engine = self._small[0].engine
        pack: list[_Waiting] = []
        batch = Batch(cached=engine.cache)
        for waiting in self._small:
            if waiting.engine is engine:
                for rendered in waiting.rendered:
                    batch.add(rendered)
                if pack and batch.tokens > self._pack_tokens:
                    break
                pack.append(waiting)
        taken = set(pack)
        self._small = deque(waiting for waiting in self._small if waiting not in taken)
        return pack

    async def _step(
        self, pack: list[_Waiting], work: Callable[[], Scores | None], outcome: Computed
    ) -> Scores:
        engine = pack[0].engine
        for waiting in pack:
            waiting.stop_the_clock()
        computed = engine.tokens_computed
        reused = engine.tokens_reused
        states = [state for waiting in pack for state in waiting.states]
        scores = await self.model_thread.run(
            lambda: engine.add_vectors(s, states) if (s := work()) else _NO_SCORES
        )
        outcome.passes += 1
        outcome.computed_tokens += engine.tokens_computed - computed
        outcome.reused_tokens += engine.tokens_reused - reused
        return scores

    async def _run(self, pack: list[_Waiting], is_retry: bool = False) -> None:
        pack = [waiting for waiting in pack if not waiting.outcome.done()]
        if not pack:
            return
        requests = [rendered for waiting in pack for rendered in waiting.rendered]
        if is_retry and Batch(requests, pack[0].engine.cache).tokens > self._pack_tokens:
            self._large += pack  # the other half has pushed their states out of the cache
            return
        shared = Computed(time.monotonic(), pack_requests=len(pack))
        setup_before = pack[0].engine.setup_seconds
        try:
            scores = await self._step(pack, lambda: pack[0].engine.logits(requests), shared)
        except Exception as error:
            if len(pack) == 1:
                self._fail(pack[0], error)
                return
        else:
            seconds = time.monotonic() - shared.started - (pack[0].engine.setup_seconds - setup_before)
            self.note_speed(sum(waiting.tokens for waiting in pack), seconds)
            end = 0
            for waiting in pack:
                start, end = end, end + len(waiting.rendered)
                waiting.end(replace(shared, scores=scores.select(range(start, end))))
            return
        # Outside the handler, whose traceback would hold on to the failed pass's memory.
        await self._run(pack[: len(pack) // 2], is_retry=True)
        await self._run(pack[len(pack) // 2 :], is_retry=True)

    def _fail(self, waiting: _Waiting, error: Exception) -> None:
        tried = waiting.pass_tokens or min(self._pack_tokens, waiting.tokens)
        if is_out_of_memory(error) and tried > waiting.engine.min_pass_tokens:
            waiting.pass_tokens = max(waiting.engine.min_pass_tokens, tried // 2)
            self._large.appendleft(waiting)
        else:
            waiting.end(error)

    async def _advance_the_large_one(self) -> None:
        while self._large and not self._running:
            waiting = self._large.popleft()
            if not waiting.outcome.done():
                pass_tokens = waiting.pass_tokens or self.large_pass_tokens(waiting.engine)
                passes = waiting.engine.passes(waiting.rendered, pass_tokens)
                self._running = waiting, passes, Computed(time.monotonic())
        if not self._running:
            return
        waiting, passes, outcome = self._running
        if not waiting.outcome.done():
            try:
                outcome.scores = await self._step([waiting], passes.__next__, outcome)
                if not outcome.scores:
                    return
                waiting.end(outcome)
            except Exception as error:
                self._fail(waiting, error)
        self._running = None
        with suppress(Broken):
            await self.model_thread.run(passes.close)
