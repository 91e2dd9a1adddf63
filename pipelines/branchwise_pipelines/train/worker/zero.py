"""DeepSpeed around the model: its settings, partitioned loading, the update and the saved state.

Importing and starting it takes seconds, which a stage that is solved exactly does without.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from branchwise.errors import BranchwiseError
from branchwise.model.compute import Compute
from branchwise.model.network import Network
from branchwise.storage.home import home
from branchwise.storage.location import Location
from branchwise.storage.scratch import scratch_folder
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.memory import PREFETCHED_WEIGHTS

# Elements. DeepSpeed's default of 5e8 would allocate 2 GB to reduce a LoRA.
BUCKET_SIZE = 20_000_000

# Unless the weights are split, only the first worker writes them, and all read them.
_COMMON = "mp_rank_00_model_states.pt"


def _import_deepspeed() -> Any:
    import deepspeed

    # On CPU DeepSpeed would compile a shared-memory all-reduce, which needs g++ and over a minute.
    # Gloo moves a LoRA's gradients in a small fraction of a step.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _is_fp32(train: Train) -> bool:
    return Compute.for_training(train.precision).is_fp32


def _deepspeed_clips(train: Train) -> bool:
    """Returns whether DeepSpeed clips. Around a bare optimizer it would, without reporting the norm."""
    return train.zero > 0 or not _is_fp32(train)


def _config(train: Train) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": train.zero,
        "overlap_comm": False,
        "reduce_bucket_size": BUCKET_SIZE,
        "allgather_bucket_size": BUCKET_SIZE,
        # By default a billion gathered weights stay for the backward pass, which is all of a small model.
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": BUCKET_SIZE,
        # Each module prefetches a bucket, however small it is, so adapters run ahead until they meet this.
        "stage3_max_live_parameters": PREFETCHED_WEIGHTS,
    }
    to_host = {"device": "cpu", "pin_memory": Compute.for_training().is_gpu}
    if train.offload != "none":
        zero["offload_optimizer"] = to_host
    if train.offload == "all":
        zero["offload_param"] = to_host
    return {
        "train_micro_batch_size_per_gpu": 1,
        # The number of packs in a step varies, so the loop marks each step's end itself.
        "managed_gradient_accumulation": False,
        "gradient_clipping": train.clip if _deepspeed_clips(train) else 0.0,
        "bf16": {"enabled": not _is_fp32(train)},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # that one needs a compiler on every node
    }


@contextmanager
def partitioned_loading(train: Train) -> Iterator[None]:
    """Under ZeRO-3, a backbone loaded in this block is split among the workers a layer at a time."""
    if train.zero < 3:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    _import_deepspeed().init_distributed()
    weakly_held = HfDeepSpeedConfig(_config(train))
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del weakly_held


class _Root(nn.Module):
    """Wraps every call to the model, since ZeRO-3 starts and ends its bookkeeping at the root's forward."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Any, *arguments: Any) -> Tensor:
        return function(*arguments)


class _ForwardOnly(_Root):
    """Takes the place of DeepSpeed's engine where there are no gradients, and each worker has all weights."""

    device = torch.device("cpu")

    def zero_optimization_partition_weights(self) -> bool:
        return False

    def destroy(self) -> None: ...


def start_engine(model: Network, train: Train, is_exact: bool = False) -> Any:
    """Returns the engine. Call it with a part of the model and its arguments: `engine(model.head, ...)`."""
    if is_exact and train.zero < 3 and not Compute.for_training().is_gpu and _is_fp32(train):
        return _ForwardOnly(model)
    head = set(model.head.learned().values())
    backbone = [
        parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in head
    ]
    groups = [{"params": list(model.head.learned().values())}]
    if backbone:
        groups.append({"params": backbone})
    optimizer = torch.optim.AdamW(groups, lr=train.lr, weight_decay=train.weight_decay, fused=True)
    engine = _import_deepspeed().initialize(model=_Root(model), optimizer=optimizer, config=_config(train))[0]
    # Of a model that was loaded in partitions, DeepSpeed moves only the parameters.
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(engine.device))
    return engine


def update(engine: Any, train: Train, head_lr: float, backbone_lr: float) -> float:
    """Applies the step's gradients, and returns their norm before clipping."""
    for group, rate in zip(engine.optimizer.param_groups, (head_lr, backbone_lr), strict=False):
        group["lr"] = rate
    if _deepspeed_clips(train):
        engine.step()
        return float(engine.get_global_grad_norm())
    norms = []
    with engine.optimizer.register_step_pre_hook(
        lambda *_: norms.append(nn.utils.clip_grad_norm_(engine.parameters(), train.clip))
    ):
        engine.step()
    return float(*norms)


def gathered(parameters: Iterable[Tensor], to_change: bool = False) -> Any:
    """Returns a block, which every worker must enter. Under ZeRO-3 the weights are whole only inside it."""
    parameters = list(parameters)
    if not any(hasattr(parameter, "ds_id") for parameter in parameters):  # DeepSpeed's mark of a split one
        return nullcontext()
    return _import_deepspeed().zero.GatheredParameters(parameters, modifier_rank=0 if to_change else None)


def save_state(engine: Any, location: Location) -> None:
    with (location / str(dist.get_rank())).written() as folder:
        engine.save_checkpoint(folder, tag=".", save_latest=False, exclude_frozen_parameters=True)


def restore_state(engine: Any, location: Location) -> None:
    names = [(location / str(rank)).names() for rank in range(dist.get_world_size())]
    with scratch_folder(home()) as scratch:
        state = scratch / "own"
        first = scratch / "first"
        state.mkdir()
        (location / str(dist.get_rank())).download_files(names[dist.get_rank()], state)
        if dist.get_rank() and _COMMON in names[0]:
            (location / "0").download_files([_COMMON], first)
            (first / _COMMON).rename(state / _COMMON)
        for name in set().union(*names):  # DeepSpeed looks for the other workers' files, but reads none
            (state / name).touch()
        # It only warns about a missing state, and training would go on from the wrong weights.
        loaded_from, _ = engine.load_checkpoint(scratch, tag=state.name, load_module_strict=False)
        if not loaded_from:
            raise BranchwiseError(f"The training state is missing from {location}. Start a new run.")
    # ZeRO-3 learns which weights a module reads from its first pass, but only if none is gathered yet.
    engine.empty_partition_cache()
