"""Replaying a pass as a CUDA graph, so that its kernels cost one launch."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from branchwise.errors import first_line

# A larger pass keeps the GPU busy for longer than its kernels take to launch, so a graph gains nothing.
MAX_GRAPH_TOKENS = 2048
MAX_GRAPHS = 64
# How often a shape must be run for its graph to be captured and checked.
RUNS_TO_CAPTURE = 3
# torch hands out this many in turn.
_NUM_STREAMS = 32
# Loading a kernel waits for the whole device, which would spoil another thread's capture.
COMPILING_OR_CAPTURING = threading.Lock()

Work = Callable[[Tensor], Tensor]
"""A pass, from one tensor of all its inputs. It must not wait for the device, or depend on their values."""

logger = logging.getLogger(__name__)


class CudaCapturer:
    """Captures graphs that share their memory, so only one may run at a time. They must all end together."""

    _alive: ClassVar["WeakSet[CudaCapturer]"] = WeakSet()

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        # Ending a graph frees its stream's cuBLAS workspace, so no other model's graphs may use that stream.
        taken = {other._stream.cuda_stream for other in self._alive}
        streams = (torch.cuda.Stream() for _ in range(_NUM_STREAMS))
        stream = next((stream for stream in streams if stream.cuda_stream not in taken), None)
        if stream is None:
            raise RuntimeError("other models have all the streams")
        self._stream: torch.cuda.Stream = stream
        self._alive.add(self)

    def __call__(self, work: Work, inputs: Tensor) -> tuple[Callable[[], Any], Tensor]:
        """Returns what replays the work on `inputs`, and the tensor that it then fills."""
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails does not restore it
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            outputs = work(inputs)
        return graph.replay, outputs


CAPTURERS: dict[str, Callable[[], Any]] = {"cuda": CudaCapturer}


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether no row differs by more than rounding in that precision explains."""
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    sizes = expected.float().flatten(1).norm(dim=1)
    gaps = (found.float() - expected.float()).flatten(1).norm(dim=1)
    return bool((gaps <= tolerance * sizes.clamp(min=sizes.mean())).all())


@dataclass
class _Graph:
    replay: Callable[[], Any]
    inputs: Tensor
    outputs: Tensor
    captured_on: Tensor
    is_right_on_those: bool = False
    is_right_on_others: bool = False
    """Only that shows that it has frozen no value."""

    def run(self, inputs: Tensor, num_rows: int) -> Tensor:
        self.inputs.copy_(inputs)
        self.replay()
        return self.outputs[:num_rows].clone()


class Graphs:
    """Runs passes, and replays those of a shape that recurs. A graph answers only after a check."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self.is_on = device.type in CAPTURERS
        self._capture: Any = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._shapes_seen: set[Hashable] = set()
        self.setup_seconds = 0.0
        """The time spent on capturing, which says nothing about the speed of later passes."""

    def __len__(self) -> int:
        """Returns how many graphs are in use."""
        return sum(graph.is_right_on_others for graph in self._graphs.values())

    def clear(self) -> None:
        self._graphs.clear()
        self._capture = None

    def run(
        self,
        work: Work,
        inputs: Tensor,
        shape: Hashable,
        num_rows: int,
        plain: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Returns the first rows of the work's result. `inputs` is on the host.

        `plain` gives the same rows with no graph, if that is done otherwise than by `work`.
        """
        graph = self._graphs.get(shape)
        if graph and graph.is_right_on_others:
            return graph.run(inputs, num_rows)
        is_repeated = graph is not None and torch.equal(inputs, graph.captured_on)
        replayed = graph.run(inputs, num_rows) if graph else None
        if graph and replayed is not None and is_repeated and graph.is_right_on_those:
            return replayed
        # After the graph, so that what it writes to a cache stays.
        outputs = plain() if plain else work(inputs.to(self._device))[:num_rows].clone()
        if graph is None or replayed is None:
            self._capture_if_due(work, inputs, shape)
        elif not agree(replayed, outputs, self._dtype):
            self._give_up("differs from the plain pass")
        elif is_repeated:
            graph.is_right_on_those = True
        else:
            graph.is_right_on_others = num_rows > 0
        return outputs

    def _capture_if_due(self, work: Work, inputs: Tensor, shape: Hashable) -> None:
        """During a merge a runner lasts only a pass or two, so a shape must recur."""
        is_due = self.is_on and shape in self._shapes_seen and len(self._graphs) < MAX_GRAPHS
        self._shapes_seen.add(shape)
        if not (is_due and COMPILING_OR_CAPTURING.acquire(blocking=False)):
            return
        started = time.monotonic()
        try:
            self._capture = self._capture or CAPTURERS[self._device.type]()
            on_device = inputs.to(self._device, copy=True)
            work(on_device)  # compiling and tuning cannot happen during a capture
            replay, outputs = self._capture(work, on_device)
            self._graphs[shape] = _Graph(replay, on_device, outputs, inputs)
        except RuntimeError as error:
            self._give_up(f"could not be captured ({first_line(error)})")
        finally:
            COMPILING_OR_CAPTURING.release()
        self.setup_seconds += time.monotonic() - started

    def _give_up(self, fault: str) -> None:
        logger.warning("Warning: a CUDA graph %s, so this model runs without graphs, and more slowly.", fault)
        self.is_on = False
        self.clear()
