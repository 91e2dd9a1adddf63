"""Doing at once the work that several requests ask for at about the same moment."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

# The least time between batches while the process is busy. Otherwise no item waits for another.
BUSY_SECONDS = 0.003

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Key, Item, Result]):
    """numpy costs a lone row ten times as much as one of a batch."""

    def __init__(
        self,
        work: Callable[[Key, Sequence[Item]], Sequence[Result]],
        is_busy: Callable[[], bool] = lambda: False,
    ) -> None:
        self._work = work
        self._is_busy = is_busy
        self._flushed_at = -math.inf
        self._waiting: dict[Key, list[tuple[Item, asyncio.Future[Result]]]] = {}

    def submit(self, key: Key, item: Item) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            wait = self._flushed_at + BUSY_SECONDS - time.monotonic()
            if wait > 0 and self._is_busy():
                loop.call_later(wait, self._flush)
            else:
                loop.call_soon(self._flush)
        future = loop.create_future()
        self._waiting.setdefault(key, []).append((item, future))
        return future

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for key, batch in waiting.items():
            self._run(key, batch)
        self._flushed_at = time.monotonic()

    def _run(self, key: Key, batch: Sequence[tuple[Item, asyncio.Future[Result]]]) -> None:
        batch = [(item, future) for item, future in batch if not future.done()]
        try:
            results = self._work(key, [item for item, _ in batch]) if batch else ()
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
            else:  # only the item at fault may fail
                for one in batch:
                    self._run(key, [one])
            return
        for (_, future), result in zip(batch, results, strict=True):
            future.set_result(result)
