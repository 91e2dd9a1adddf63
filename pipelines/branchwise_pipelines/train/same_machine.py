"""Ray Train's backend for an embedded Ray. Its controller loads this, so torch is imported only in use."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

TIMEOUT_SECONDS = 1800


def _join(rendezvous: str, rank: int, world_size: int) -> None:
    from branchwise_pipelines.train.process_group import join_group

    join_group(rendezvous, TIMEOUT_SECONDS, rank, world_size)


def _use_own_device() -> Any:
    from ray.train.torch import TorchConfig

    return TorchConfig().train_func_context()


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, config: "SameMachineConfig") -> None:
        size = len(worker_group)
        joins = [
            worker_group.execute_single_async(rank, _join, config.rendezvous, rank, size)
            for rank in range(size)
        ]
        ray.get(joins)


@dataclass
class SameMachineConfig(BackendConfig):
    """Workers meet through a file, because torch's TCP store listens on every interface."""

    rendezvous: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend

    @property
    def train_func_context(self) -> Any:
        return _use_own_device
