"""Joining the workers in a process group."""

import os
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

_TorchBackend: Any = TorchConfig().backend_cls


def _backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"


def join_group(rendezvous: str, timeout_s: int, rank: int, world_size: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    backend = _backend()
    if backend == "nccl":
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        backend, f"file://{rendezvous}", timedelta(seconds=timeout_s), world_size, rank
    )


class _DeviceBackend(_TorchBackend):
    def on_start(self, worker_group: Any, config: TorchConfig) -> None:
        # Over gloo, a worker whose GPU does not start gets far enough to say so.
        backend = "gloo" if "gloo" in worker_group.execute(_backend) else "nccl"
        super().on_start(worker_group, replace(config, backend=backend))


@dataclass
class ClusterConfig(TorchConfig):
    """The workers' real devices choose the backend, so that a cluster can be rehearsed on logical GPUs."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _DeviceBackend
