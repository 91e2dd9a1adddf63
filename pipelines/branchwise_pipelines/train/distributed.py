"""Joining the workers: their process group, and the DeepSpeed engine around the model."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from branchwise_pipelines.recipe import Train

# Elements. DeepSpeed's default of 5e8 would allocate 2 GB to reduce a LoRA.
BUCKET_SIZE = 20_000_000


def _join(rendezvous: str, timeout_s: int, rank: int, world_size: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group(
        "nccl" if ray.get_gpu_ids() else "gloo",
        f"file://{rendezvous}",
        timedelta(seconds=timeout_s),
        world_size,
        rank,
    )


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, config: "SameMachineConfig") -> None:
        size = len(worker_group)
        arguments = (config.rendezvous, config.timeout_s)
        ray.get(
            [worker_group.execute_single_async(rank, _join, *arguments, rank, size) for rank in range(size)]
        )


@dataclass
class SameMachineConfig(TorchConfig):
    """Workers meet through a file, because torch's TCP store listens on every interface."""

    rendezvous: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


def start_engine(model: torch.nn.Module, train: Train) -> Any:
    import deepspeed

    # On CPU DeepSpeed would compile a shared-memory all-reduce, which needs g++ and over a minute.
    # Gloo moves a LoRA's gradients in a small fraction of a step.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(trainable, lr=train.lr, weight_decay=train.weight_decay),
        config={
            "train_micro_batch_size_per_gpu": 1,
            # The number of packs in a step varies, so the loop marks each step's end itself.
            "managed_gradient_accumulation": False,
            "gradient_clipping": train.clip,
            "zero_optimization": {
                "stage": train.zero,
                "overlap_comm": False,
                "reduce_bucket_size": BUCKET_SIZE,
                "allgather_bucket_size": BUCKET_SIZE,
            },
        },
    )
    return engine


def gathered(model: torch.nn.Module) -> Any:
    """Under ZeRO-3 the trained weights are whole only inside this block, which every rank must enter."""
    import deepspeed

    return deepspeed.zero.GatheredParameters([p for p in model.parameters() if p.requires_grad])
