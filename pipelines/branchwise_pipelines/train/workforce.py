"""How many workers a run has, and what each asks of the cluster."""

from dataclasses import dataclass

from branchwise import runtime
from branchwise.capacity import Capacity
from branchwise.errors import InputError

DEFAULT_CPU_WORKERS = 2


@dataclass(frozen=True)
class Workforce:
    count: int
    each: dict[str, float]


def workforce(wanted: int | None, must_fit: bool = False) -> Workforce:
    """One worker a GPU. On CPU, two processes outrun one process with twice the threads."""
    capacity = Capacity.of_cluster("training")
    gpus, cores = (
        capacity.usual("GPU"),
        runtime.num_cores() if runtime.is_embedded() else capacity.usual("CPU"),
    )
    count = wanted or gpus or min(DEFAULT_CPU_WORKERS, max(1, cores))
    # Beside a GPU, the cores run an offloaded optimizer.
    share = max(1, cores // count) if runtime.is_embedded() else capacity.cores_per_gpu()
    each = {"CPU": float(share)} | ({"GPU": 1} if gpus else {})
    if must_fit and runtime.is_embedded() and count > (room := capacity.room(each)):
        raise InputError(f"train.workers is {count}, and this machine has room for {room}. Lower it.")
    if must_fit:
        capacity.require(count, each, "train.workers")
    return Workforce(count, each | capacity.placement)
