"""Replaying a pass as a CUDA graph, so that its kernels cost one launch."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from branchwise.errors import first_line

# A larger pass keeps the GPU busy for longer than its kernels take to launch, so a graph gains nothing.
MAX_GRAPH_TOKENS = 2048
MAX_GRAPHS = 64
# How often a shape must be run for its graph to be captured and checked.
RUNS_TO_CAPTURE = 3
# Loading a kernel waits for the whole device, which would spoil another thread's capture.
COMPILING_OR_CAPTURING = threading.Lock()

Work = Callable[[Tensor], Tensor]
"""A pass, from one tensor of all its inputs. It must not wait for the device, or depend on their values."""

logger = logging.getLogger(__name__)


class CudaCapturer:
    """Captures graphs that share their memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work, inputs: Tensor) -> tuple[Callable[[], Any], Tensor]:
        """Returns what replays the work on `inputs`, and the tensor that it then fills."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
            outputs = work(inputs)
        return graph.replay, outputs


CAPTURERS: dict[str, Callable[[], Any]] = {"cuda": CudaCapturer}


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results differ by no more than rounding in that precision explains."""
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())


@dataclass
class _Graph:
    replay: Callable[[], Any]
    inputs: Tensor
    outputs: Tensor
    captured_on: Tensor | None
    """The inputs of its capture, until it has been checked on others."""


class Graphs:
    """Runs passes, and replays those of a shape that recurs. A graph answers only after a check."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._capture = CAPTURERS[device.type]() if device.type in CAPTURERS else None
        self._graphs: dict[Hashable, _Graph] = {}
        self._shapes_seen: set[Hashable] = set()
        self.setup_seconds = 0.0
        """The time spent on capturing, which says nothing about the speed of later passes."""

    @property
    def is_on(self) -> bool:
        return self._capture is not None

    def __len__(self) -> int:
        """Returns how many graphs are in use."""
        return sum(graph.captured_on is None for graph in self._graphs.values())

    def run(self, work: Work, inputs: Tensor, shape: Hashable) -> Tensor:
        """`inputs` is on the host. The next run may write over the result."""
        graph = self._graphs.get(shape)
        if graph and graph.captured_on is None:
            graph.inputs.copy_(inputs)
            graph.replay()
            return graph.outputs
        if graph:
            return self._check(graph, work, inputs)
        on_device = inputs.to(self._device, copy=True)
        outputs = work(on_device)  # it also compiles and tunes, which cannot happen during a capture
        # During a merge a runner lasts only a pass or two, so a shape must recur.
        is_due = self._capture and shape in self._shapes_seen and len(self._graphs) < MAX_GRAPHS
        self._shapes_seen.add(shape)
        if self._capture and is_due and COMPILING_OR_CAPTURING.acquire(blocking=False):
            started = time.monotonic()
            try:
                replay, replayed = self._capture(work, on_device)
                self._graphs[shape] = _Graph(replay, on_device, replayed, inputs)
            except RuntimeError as error:
                self._give_up(f"could not be captured ({first_line(error)})")
            finally:
                COMPILING_OR_CAPTURING.release()
            self.setup_seconds += time.monotonic() - started
        return outputs

    def _check(self, graph: _Graph, work: Work, inputs: Tensor) -> Tensor:
        """Runs both. The plain pass goes last, so that what it writes to a cache stays."""
        assert graph.captured_on is not None
        graph.inputs.copy_(inputs)
        graph.replay()
        replayed = graph.outputs.clone()
        outputs = work(inputs.to(self._device))
        if not agree(replayed, outputs, self._dtype):
            self._give_up("differs from the plain pass")
        elif not torch.equal(inputs, graph.captured_on):  # on those, a value that it froze would go unnoticed
            graph.captured_on = None
        return outputs

    def _give_up(self, fault: str) -> None:
        logger.warning("Warning: a CUDA graph %s, so this model runs without graphs, and more slowly.", fault)
        self._capture = None
        self._graphs.clear()
