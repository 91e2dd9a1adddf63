"""The memory of each phase of a run, from the backbone's shape, and whether a machine has it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from ray._common.utils import get_system_memory

from branchwise.evaluation import checks
from branchwise.model.shared import DEFAULT_CACHE_MB, working_tokens
from branchwise.model.spec import DEFAULT_ENGINE, EngineSettings
from branchwise_pipelines.train.memory import GIB, OVERHEAD_BYTES, Setting, Shape
from branchwise_pipelines.train_settings import Tune


@dataclass(frozen=True)
class Machine:
    """In bytes."""

    gpu: float | None
    host: float

    @classmethod
    def this(cls) -> "Machine":
        return cls(torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else None, get_system_memory())


@dataclass(frozen=True)
class Phase:
    """Its peak, in bytes."""

    name: str
    gpu: float
    """On each card. 0 where the CPU computes."""
    host: float
    """Of all its processes on one node."""

    def __str__(self) -> str:
        on_gpu = f"{self.gpu / GIB:.1f} GiB a GPU and " if self.gpu else ""
        return f"{self.name}: {on_gpu}{self.host / GIB:.1f} GiB on the host"


def shortfalls(phases: Iterable[Phase], machine: Machine) -> list[str]:
    return [
        f"{phase.name} needs about {need / GIB:.1f} GiB of {kind} memory, and there is {room / GIB:.1f}"
        for phase in phases
        for kind, need, room in (("GPU", phase.gpu, machine.gpu or 0), ("host", phase.host, machine.host))
        if need > room
    ]


def training(setting: Setting, tune: Tune, tokens: int, checkpointing: bool, workers_here: int) -> Phase:
    name, need = f"tuning ({tune})", setting.need(tune, tokens, checkpointing).total
    if setting.on_gpu:
        return Phase(name, need, workers_here * setting.host_bytes(tune))
    return Phase(name, 0, workers_here * need)


def finishing(
    config: Any, path_tokens: int, longest_record: int, dtype: torch.dtype, on_gpu: bool
) -> list[Phase]:
    """What `run` does after training. `dtype` is the precision that `auto` stands for."""
    shape, checked_tokens = Shape.of(config), min(path_tokens, checks.path_tokens_for(longest_record))
    return [
        _engine("evaluation", shape, dtype, path_tokens, DEFAULT_ENGINE, on_gpu),
        _engine("checking in fp32", shape, torch.float32, checked_tokens, checks.SETTINGS, on_gpu),
    ]


def serving(config: Any, path_tokens: int, dtype: torch.dtype, on_gpu: bool) -> Phase:
    """Of one replica, with the default cache."""
    return _engine("serving", Shape.of(config), dtype, path_tokens, DEFAULT_ENGINE, on_gpu)


def _engine(
    name: str, shape: Shape, dtype: torch.dtype, path_tokens: int, settings: EngineSettings, on_gpu: bool
) -> Phase:
    weights = shape.weights * dtype.itemsize
    activations = settings.pack_tokens * shape.activations * torch.float32.itemsize
    if not on_gpu:  # a CPU pays only for the part of the cache that it fills
        return Phase(name, 0, weights + activations + OVERHEAD_BYTES)
    kv_bytes_per_layer = 2 * shape.keys * dtype.itemsize
    cache_mb = DEFAULT_CACHE_MB["cuda"] if settings.cache_mb is None else settings.cache_mb
    tokens = working_tokens(path_tokens, settings.pack_tokens)
    pool = cache_mb * 2**20 + tokens * shape.layers * kv_bytes_per_layer
    # One layer's past is gathered and then copied, padded to as much as four times its length.
    past = 2 * 4 * path_tokens * kv_bytes_per_layer
    # The weights are whole on the host before they move.
    return Phase(name, weights + pool + activations + past + OVERHEAD_BYTES, weights + OVERHEAD_BYTES)
