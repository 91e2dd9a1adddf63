"""Lanes: threads that each take a pass, or some rows of one, from end to end.

torch's own threads split every operator and spin until the last is done, so one that loses its core to
another process holds up the rest hundreds of times in a pass. Lanes seldom meet, sleep while they wait,
and take over each other's work.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch

from branchwise.model.compute import Compute

# Each lane reads all the weights and needs Python's lock, so further cores join a lane and do not add one.
MOST_LANES = 4
# With fewer rows, a lane spends longer reading the weights than multiplying by them.
FEWEST_ROWS = 96
# int8's weights are a quarter of the size, and its kernels have no threads of their own to fall back on.
FEWEST_INT8_ROWS = 16
# With more, a lane's temporaries leave its core's cache.
MOST_ROWS = 256

Item = TypeVar("Item")
Result = TypeVar("Result")


class Lanes:
    """One lane, which is the caller's own thread with all of torch's."""

    count = 1

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `work` in a lane. Only such work may call `map`."""
        return work(*arguments)

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [work(item) for item in items]

    def shares(self, num_rows: int) -> list[slice]:
        """Divides the rows into equal runs, so that every lane gets as many."""
        return [slice(0, num_rows)]


class ParallelLanes(Lanes):
    """Several lanes, which divide torch's threads among them."""

    def __init__(self, count: int, num_threads: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="lane")
        all_started = threading.Barrier(count)

        def start() -> None:
            torch.get_num_threads()  # or a thread's first operator would reset the number
            torch.set_num_threads(num_threads // count)
            all_started.wait()

        for started in [self._pool.submit(start) for _ in range(count)]:
            started.result()
        torch.set_num_threads(num_threads)  # the last one set is the default for new threads

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return self._pool.submit(_in_inference_mode, work, *arguments).result()

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        results: dict[int, Result] = {}
        untaken = enumerate(items)

        def take() -> None:
            for place, item in untaken:
                results[place] = work(item)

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
        return [results[place] for place in range(len(items))]

    def shares(self, num_rows: int) -> list[slice]:
        count = self.count * math.ceil(num_rows / (self.count * MOST_ROWS))
        return [slice(*bounds) for bounds in pairwise(num_rows * cut // count for cut in range(count + 1))]


def _in_inference_mode(work: Callable[..., Result], *arguments: Any) -> Result:
    with torch.inference_mode():
        return work(*arguments)


ONE_LANE = Lanes()
_parallel_lanes = cache(ParallelLanes)


def lanes_for(compute: Compute, num_rows: int) -> Lanes:
    """Returns the lanes for a pass of that size, within the caller's number of torch threads."""
    num_threads = torch.get_num_threads()
    count = max(count for count in range(1, MOST_LANES + 1) if num_threads % count == 0)
    fewest = FEWEST_INT8_ROWS if compute.is_int8 else FEWEST_ROWS
    if compute.device.type != "cpu" or count == 1 or num_rows < count * fewest:
        return ONE_LANE
    return _parallel_lanes(count, num_threads)
