"""An estimate of the memory that one worker needs, made before it loads any weights."""

import os
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Setting:
    config: Any
    train: Train
    workers: int
    dtype: torch.dtype
    on_gpu: bool

    def need(self, tune: Tune, tokens: int, checkpointing: bool) -> Need:
        """`tokens` is the largest pack."""
        config, train, size = self.config, self.train, self.dtype.itemsize
        width, inner, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
        head = getattr(config, "head_dim", None) or width // config.num_attention_heads
        queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
        shapes = [(width, queries)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
        layer, embeddings = sum(a * b for a, b in shapes), config.vocab_size * width
        backbone = layers * layer + embeddings * (1 if config.tie_word_embeddings else 2)
        adapter = layers * train.lora_rank * sum(a + b for a, b in shapes)
        trained = {"head": 0, "lora": adapter, "full": layers * layer + embeddings}[tune]

        def share(from_stage: int) -> float:
            return 1 / self.workers if train.zero >= from_stage else 1

        offload = train.offload if self.on_gpu else "none"
        held = 0 if offload == "all" else (backbone + adapter * (tune == "lora")) * share(3)
        gathered = (embeddings + layer) * (train.zero == 3)
        # An fp32 copy, its gradient and Adam's two moments.
        optimizer = trained * (size * share(2) + (16 * share(1) if offload == "none" else 0))
        # What autograd keeps of one layer for one token.
        kept = 4 * inner + 8 * width + 2 * queries + 4 * keys
        if tune == "head":
            activations = kept
        else:
            activations = layers * width + 2 * kept if checkpointing else (layers + 1) * kept
        return Need(
            (held + gathered) * size,
            optimizer,
            activations * tokens * size * (1 if self.on_gpu or train.zero == 3 else CPU_ACTIVATION_FACTOR),
        )


def room() -> float:
    """The bytes that this worker can count on: its GPU's, or its share of the node's."""
    if torch.cuda.is_available():
        return torch.cuda.mem_get_info()[1]
    # Ray kills workers when a node's memory is 95% full.
    total = get_system_memory()
    free = min(psutil.virtual_memory().available, total) - 0.05 * total
    return free / int(os.environ["LOCAL_WORLD_SIZE"]) + psutil.Process().memory_full_info().uss
