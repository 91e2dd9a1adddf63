"""Filling forward passes with whatever requests are waiting. It knows neither HTTP nor Ray."""

import asyncio
from collections import deque
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from torch import Tensor

from branchwise.model.batching import fill_packs
from branchwise.model.render import Rendered


@dataclass(frozen=True)
class Outcome:
    logits: Sequence[Tensor]
    pack_requests: int


@dataclass(frozen=True)
class _Waiting:
    rendered: Rendered
    outcome: asyncio.Future[Outcome]


class Scheduler:
    """First come, first served. An idle model starts at once; what arrives meanwhile shares the next pass."""

    def __init__(
        self,
        compute: Callable[[Sequence[Rendered]], list[list[Tensor]]],
        pack_tokens: int,
        cached: Container[bytes] = (),
    ) -> None:
        self._compute = compute
        self._pack_tokens = pack_tokens
        self._cached = cached
        self._waiting: deque[_Waiting] = deque()
        self._draining: asyncio.Task[None] | None = None
        # Off the event loop, or nothing could queue during a pass.
        self._model_thread = ThreadPoolExecutor(1, thread_name_prefix="model")

    async def submit(self, rendered: Rendered) -> Outcome:
        waiting = _Waiting(rendered, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await waiting.outcome

    async def _drain(self) -> None:
        while True:
            self._waiting = deque(waiting for waiting in self._waiting if not waiting.outcome.cancelled())
            if not self._waiting:
                return
            pack = next(
                fill_packs(self._waiting, lambda waiting: waiting.rendered, self._pack_tokens, self._cached)
            )
            await self._run([self._waiting.popleft() for _ in pack])

    async def _run(self, pack: list[_Waiting]) -> None:
        requests = [waiting.rendered for waiting in pack]
        try:
            logits = await asyncio.get_running_loop().run_in_executor(
                self._model_thread, self._compute, requests
            )
        except Exception as error:
            if len(pack) > 1:  # alone, each fails only for its own fault
                for waiting in pack:
                    await self._run([waiting])
            elif not pack[0].outcome.cancelled():
                pack[0].outcome.set_exception(error)
            return
        for waiting, rows in zip(pack, logits, strict=True):
            if not waiting.outcome.cancelled():
                waiting.outcome.set_result(Outcome(rows, len(pack)))
