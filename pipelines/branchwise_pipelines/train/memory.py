"""An estimate of the memory that one worker needs, made before it loads any weights."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import psutil

from branchwise.cluster import ray_compat
from branchwise.model.compute import Compute
from branchwise.model.family import choose_family
from branchwise.model.spec import Shape
from branchwise_pipelines.recipe.training import Train, Tune

GIB = 2**30
# Python, torch and DeepSpeed with its buckets, or on a GPU its context and kernels.
OVERHEAD_BYTES = 1.3 * GIB
# What a CPU worker holds for each byte of activations, where its heap keeps freed memory.
CPU_ACTIVATION_FACTOR = 1.6
# Of a frozen backbone's states, which a worker keeps on the host.
HEAD_STATE_BYTES = 2 * GIB
# How far ZeRO-3 may gather ahead of the layer at work. DeepSpeed's default is ten times as many.
PREFETCHED_WEIGHTS = 100_000_000


@dataclass(frozen=True)
class Need:
    """The memory that a worker needs where it computes, in bytes."""

    weights: float
    optimizer: float
    """The optimizer's state, with the gradients."""
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.activations + OVERHEAD_BYTES

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in vars(self).items())
        return f"{self.total / GIB:.1f} GiB ({parts})"


@dataclass(frozen=True)
class Setting:
    """What a worker's memory depends on: the backbone, the recipe, the workers and the device."""

    config: Any
    train: Train
    workers: int
    compute: Compute

    @cached_property
    def _shape(self) -> Shape:
        return choose_family(self.config).shape(self.config)

    def _trained(self, tune: Tune) -> int:
        shape = self._shape
        adapter = self.train.lora_rank * shape.lora_weights_per_rank
        return {"head": 0, "lora": adapter, "full": shape.layers * shape.layer + shape.embeddings}[tune]

    def _share(self, from_stage: int) -> float:
        """Returns a worker's share of what ZeRO splits from that stage on."""
        return 1 / self.workers if self.train.zero >= from_stage else 1

    def need(self, tune: Tune, tokens: int, checkpointing: bool) -> Need:
        """Returns what a worker needs when its largest pack has `tokens` tokens."""
        shape = self._shape
        train = self.train
        size = self.compute.dtype.itemsize
        trained = self._trained(tune)
        offload = train.offload if self.compute.is_gpu else "none"
        adapter = trained if tune == "lora" else 0
        held = 0 if offload == "all" else (shape.weights + adapter) * self._share(3)
        # Prefetching stops at its limit, which the embeddings or a layer may pass by themselves.
        ahead = min(PREFETCHED_WEIGHTS, shape.weights)
        gathered = max(shape.embeddings + shape.layer, ahead) if train.zero == 3 else 0
        # An fp32 copy, its gradient and Adam's two moments.
        state_bytes = 16 * self._share(1) if offload == "none" else 0
        optimizer = trained * (size * self._share(2) + state_bytes)
        if tune == "head":
            activations = shape.activations
        elif checkpointing:
            activations = shape.layers * shape.width + 2 * shape.activations
        else:
            activations = (shape.layers + 1) * shape.activations
        factor = 1 if self.compute.is_gpu or train.zero == 3 else CPU_ACTIVATION_FACTOR
        return Need((held + gathered) * size, optimizer, activations * tokens * size * factor)

    def host_bytes(self, tune: Tune) -> float:
        """Returns the host's peak for a GPU's worker: while it loads the weights, or a saved state."""
        weights = self._shape.weights * self.compute.dtype.itemsize * self._share(3)
        # A saved state is an fp32 copy and two moments. Offloaded, it lands beside a copy and its gradient.
        state = self._trained(tune) * self._share(1) * (12 if self.train.offload == "none" else 20)
        peak = weights + state if self.train.offload == "all" else max(weights, state)
        return peak + (HEAD_STATE_BYTES if tune == "head" else 0) + OVERHEAD_BYTES

    def wants_checkpointing(self, packs: Iterable[tuple[Tune, int]], capacity: float) -> bool:
        """Returns whether to use gradient checkpointing. `packs` has each stage's largest."""
        if self.train.gradient_checkpointing is not None:
            return self.train.gradient_checkpointing
        return any(self.need(*pack, checkpointing=False).total > 0.9 * capacity for pack in packs)


def measure_capacity(compute: Compute) -> float:
    """Returns the bytes that this worker can count on: its GPU's, or its share of the node's."""
    if gpu_bytes := compute.gpu_bytes():
        return gpu_bytes
    # Ray kills workers when a node's memory is 95% full.
    total = ray_compat.machine_memory()
    free = min(psutil.virtual_memory().available, total) - 0.05 * total
    return free / int(os.environ["LOCAL_WORLD_SIZE"]) + psutil.Process().memory_full_info().uss
