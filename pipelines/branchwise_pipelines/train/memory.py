"""An estimate of the memory that one worker needs, made before it loads any weights."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import psutil
import torch
from ray._common.utils import get_system_memory

from branchwise_pipelines.train_settings import Train, Tune

GIB = 2**30
# Python, torch and DeepSpeed with its buckets, or on a GPU its context and kernels.
OVERHEAD_BYTES = 1.3 * GIB
# What a CPU worker holds for each byte of activations, where its heap keeps freed memory.
CPU_ACTIVATION_FACTOR = 1.6
# Of a frozen backbone's states, which a worker keeps on the host.
HEAD_STATE_BYTES = 2 * GIB


@dataclass(frozen=True)
class Need:
    """In bytes, where the worker computes."""

    weights: float
    optimizer: float
    """With the gradients."""
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.activations + OVERHEAD_BYTES

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in vars(self).items())
        return f"{self.total / GIB:.1f} GiB ({parts})"


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


@dataclass(frozen=True)
class Shape:
    """A backbone's sizes, counted in elements and not in bytes."""

    layers: int
    width: int
    keys: int
    """Of one token in one layer."""
    layer: int
    embeddings: int
    weights: int
    lora_weights_per_rank: int
    activations: int
    """What autograd keeps of one layer for one token."""

    @classmethod
    def of(cls, config: Any) -> "Shape":
        width, inner, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
        queries = config.num_attention_heads * head_width(config)
        keys = config.num_key_value_heads * head_width(config)
        matrices = [(width, queries)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
        layer, embeddings = sum(a * b for a, b in matrices), config.vocab_size * width
        return cls(
            layers=layers,
            width=width,
            keys=keys,
            layer=layer,
            embeddings=embeddings,
            weights=layers * layer + embeddings * (1 if config.tie_word_embeddings else 2),
            lora_weights_per_rank=layers * sum(a + b for a, b in matrices),
            activations=4 * inner + 8 * width + 2 * queries + 4 * keys,
        )


@dataclass(frozen=True)
class Setting:
    config: Any
    train: Train
    workers: int
    dtype: torch.dtype
    on_gpu: bool

    @cached_property
    def _shape(self) -> Shape:
        return Shape.of(self.config)

    def _trained(self, tune: Tune) -> int:
        shape = self._shape
        adapter = self.train.lora_rank * shape.lora_weights_per_rank
        return {"head": 0, "lora": adapter, "full": shape.layers * shape.layer + shape.embeddings}[tune]

    def _share(self, from_stage: int) -> float:
        """Of what ZeRO splits from that stage on."""
        return 1 / self.workers if self.train.zero >= from_stage else 1

    def need(self, tune: Tune, tokens: int, checkpointing: bool) -> Need:
        """`tokens` is the largest pack."""
        shape, train, size, trained = self._shape, self.train, self.dtype.itemsize, self._trained(tune)
        offload = train.offload if self.on_gpu else "none"
        held = 0 if offload == "all" else (shape.weights + trained * (tune == "lora")) * self._share(3)
        gathered = (shape.embeddings + shape.layer) * (train.zero == 3)
        # An fp32 copy, its gradient and Adam's two moments.
        optimizer = trained * (size * self._share(2) + (16 * self._share(1) if offload == "none" else 0))
        if tune == "head":
            activations = shape.activations
        elif checkpointing:
            activations = shape.layers * shape.width + 2 * shape.activations
        else:
            activations = (shape.layers + 1) * shape.activations
        return Need(
            (held + gathered) * size,
            optimizer,
            activations * tokens * size * (1 if self.on_gpu or train.zero == 3 else CPU_ACTIVATION_FACTOR),
        )

    def host_bytes(self, tune: Tune) -> float:
        """The peak of a GPU's worker: while it loads the weights, or a saved state."""
        weights = self._shape.weights * self.dtype.itemsize * self._share(3)
        # A saved state is an fp32 copy and two moments. Offloaded, it lands beside a copy and its gradient.
        state = self._trained(tune) * self._share(1) * (12 if self.train.offload == "none" else 20)
        peak = weights + state if self.train.offload == "all" else max(weights, state)
        return peak + (HEAD_STATE_BYTES if tune == "head" else 0) + OVERHEAD_BYTES

    def wants_checkpointing(self, packs: Iterable[tuple[Tune, int]], room: float) -> bool:
        """`packs` has each stage's largest."""
        if self.train.gradient_checkpointing is not None:
            return self.train.gradient_checkpointing
        return any(self.need(*pack, checkpointing=False).total > 0.9 * room for pack in packs)


def room() -> float:
    """The bytes that this worker can count on: its GPU's, or its share of the node's."""
    if torch.cuda.is_available():
        return torch.cuda.mem_get_info()[1]
    # Ray kills workers when a node's memory is 95% full.
    total = get_system_memory()
    free = min(psutil.virtual_memory().available, total) - 0.05 * total
    return free / int(os.environ["LOCAL_WORLD_SIZE"]) + psutil.Process().memory_full_info().uss
