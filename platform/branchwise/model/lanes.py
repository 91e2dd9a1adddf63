"""Lanes: threads that each take a pass, or some rows of one, from end to end.

torch's own threads split every operator and spin until the last is done, so one that loses its core to
another process holds up the rest hundreds of times in a pass. Lanes seldom meet, sleep while they wait,
and take over each other's work.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch

from branchwise.model.compute import Compute

# Each lane reads all the weights and needs Python's lock, so further cores join a lane and do not add one.
MAX_LANES = 4
# With fewer rows, a lane spends longer reading the weights than multiplying by them.
MIN_ROWS = 96
# int8's kernels have no threads, so there only a lane can use a core, and a few rows are worth one.
MIN_INT8_ROWS = 16
# More lanes than this would queue for Python's lock, unless each has many rows.
MAX_SHORT_LANES = 16
MIN_LONG_ROWS = 128
# A pack of the default size gives this many lanes a full share, or an encoder's longest window, each.
LANES_A_PACK = 8
# With more, a lane's temporaries leave its core's cache.
MAX_ROWS = 256

Item = TypeVar("Item")
Result = TypeVar("Result")

_load_library = cache(ctypes.CDLL)
_lent_threads = ContextVar("lent_threads", default=0)


class Lanes:
    """One lane, which is the caller's own thread with all of torch's."""

    count = 1

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `work` in a lane. Only such work may call `map`."""
        return work(*arguments)

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [work(item) for item in items]

    def shares(self, num_rows: int) -> list[slice]:
        """Divides the rows into equal runs, so that every lane gets as many. None is empty."""
        return [slice(0, num_rows)]


class DividingLanes(Lanes):
    """Lanes that take a few rows at a time. That pays even for one, unless torch's threads share it."""

    def shares(self, num_rows: int) -> list[slice]:
        count = max(1, min(num_rows, self.count * math.ceil(num_rows / (self.count * MAX_ROWS))))
        return [slice(*bounds) for bounds in pairwise(num_rows * part // count for part in range(count + 1))]


def _limit_this_thread(num_threads: int) -> None:
    """`torch.set_num_threads` would also change MKL for other threads, whose attention would slow."""
    torch.get_num_threads()  # or a thread's first operator would reset the number
    libraries = _load_library(torch._C.__file__)
    libraries.omp_set_num_threads(num_threads)
    if torch.backends.mkl.is_available():
        libraries.MKL_Set_Num_Threads_Local(num_threads)


@contextmanager
def lend_cores_to_lanes() -> Iterator[None]:
    """Runs the caller's own operators on one thread. torch's others would spin on the lanes' cores."""
    num_threads = torch.get_num_threads()
    token = _lent_threads.set(num_threads)
    _limit_this_thread(1)
    try:
        yield
    finally:
        _limit_this_thread(num_threads)
        _lent_threads.reset(token)


class ParallelLanes(DividingLanes):
    """Several lanes, on threads of one pool."""

    def __init__(self, count: int, pool: ThreadPoolExecutor) -> None:
        self.count = count
        self._pool = pool

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return self._pool.submit(_in_inference_mode, work, *arguments).result()

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        results: dict[int, Result] = {}
        untaken = enumerate(items)

        def take() -> None:
            for index, item in untaken:
                results[index] = work(item)

        helpers = [
            self._pool.submit(_in_inference_mode, take) for _ in range(min(self.count, len(items)) - 1)
        ]
        try:
            take()
        finally:
            # One that has not begun may be behind another engine's pass.
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        return [results[index] for index in range(len(items))]


def _in_inference_mode(work: Callable[..., Result], *arguments: Any) -> Result:
    with torch.inference_mode():
        return work(*arguments)


ONE_LANE = Lanes()


@cache
def _pool(size: int, num_threads: int) -> ThreadPoolExecutor:
    """Returns threads that divide torch's own among them."""
    return ThreadPoolExecutor(size, "lane", _limit_this_thread, (num_threads // size,))


forget_threads = _pool.cache_clear


def size_pass(compute: Compute, pack_tokens: int) -> int:
    """Returns the tokens in a full pass. In int8 it grows with the cores, so that each has a lane."""
    return pack_tokens * (math.ceil(torch.get_num_threads() / LANES_A_PACK) if compute.is_int8 else 1)


def choose_lanes(compute: Compute, num_rows: int) -> Lanes:
    """Returns the lanes for a pass of that size, within the caller's number of torch threads."""
    num_threads = _lent_threads.get() or torch.get_num_threads()
    if compute.is_int8:
        busy = max(min(MAX_SHORT_LANES, num_rows // MIN_INT8_ROWS), num_rows // MIN_LONG_ROWS)
        count = min(num_threads, busy)
        return ParallelLanes(count, _pool(num_threads, num_threads)) if count > 1 else DividingLanes()
    count = max(count for count in range(1, MAX_LANES + 1) if num_threads % count == 0)
    if compute.device.type != "cpu" or count == 1 or num_rows < count * MIN_ROWS:
        return ONE_LANE
    return ParallelLanes(count, _pool(count, num_threads))
