"""Inputs as a Ray data set of chunks: each file is read by one task, and any worker can take a chunk."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, Generic, TypeVar

import pyarrow
import ray

from branchwise.cluster.resources import Capacity
from branchwise.cluster.session import Cluster
from branchwise_pipelines.cluster.chunks import IsDone, list_chunks
from branchwise_pipelines.tables.inputs import Input

Value = TypeVar("Value")

# Reading is light. Asking for less than a CPU also keeps Ray from fusing the next step into the reader.
_READER_CPUS = 0.25
# Small files share a task, which costs far more to start than one of them does to read.
_READ_TASKS_A_CORE = 8


class PerProcess(Generic[Value]):
    """A value that each process makes once. Ray Data would unpickle it anew for every block."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self.get = cache(make)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_once, (pickle.dumps(self._make),)


@lru_cache(1)
def _unpickle_once(make: bytes) -> PerProcess[Any]:
    return PerProcess(pickle.loads(make))


def numbered(count: int) -> Any:
    """Returns a data set of the numbers of so many files, in its column `id`."""
    quieten_ray_data()
    blocks = min(count, _READ_TASKS_A_CORE * max(1, Cluster.current().cores()))
    dataset = ray.data.range(count, override_num_blocks=blocks)
    # The hash shuffle reserves actors of its own, for which a small machine has no room.
    dataset.context.shuffle_strategy = ray.data.context.ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
    return dataset


def as_result(value: Any) -> pyarrow.Table:
    """Returns a table through which a step hands any object to the driver."""
    return pyarrow.table({"result": [pickle.dumps(value)]})


def read_results(dataset: Any) -> Iterator[Any]:
    """Yields each result as soon as it is there. Prefetching would hold some back."""
    blocks = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    return (pickle.loads(result) for block in blocks if len(block) for result in block["result"].to_pylist())


def read_chunks(
    inputs: Sequence[Input],
    chosen: Sequence[int],
    max_rows: int,
    block_bytes: int,
    is_done: IsDone | None = None,
) -> Any:
    """Returns a data set of the chosen inputs' chunks. `block_bytes` holds for its later steps too."""

    def read(batch: dict[str, Any]) -> Iterator[pyarrow.Table]:
        yield from list_chunks(inputs, (chosen[position] for position in batch["id"]), max_rows, is_done)

    dataset = numbered(len(chosen))
    dataset.context.target_max_block_size = block_bytes
    readers = ray.data.TaskPoolStrategy(size=max(1, Cluster.current().cores()))
    return dataset.map_batches(read, batch_size=None, num_cpus=_READER_CPUS, compute=readers)


def actor_pool(actors: int | None, asker: str = "--actors") -> dict[str, Any]:
    """Returns Ray Data's options for a pool of actors that each hold a model, once there is capacity."""
    capacity = Capacity.of_cluster("training")
    min_actors, sizing = capacity.scoring_actors(actors)
    capacity.wait_for_slots(min_actors, sizing.each, asker)
    return {
        "compute": ray.data.ActorPoolStrategy(min_size=min_actors, max_size=sizing.count),
        "num_cpus": sizing.each["CPU"],
        "num_gpus": sizing.each["GPU"],
        "resources": capacity.placement,
    }


def quieten_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # Wrapped, an error would lose its cause on the way to the driver.
    context.raise_original_map_exception = True
    # Errors reach the caller as exceptions; Ray Data would also print each with a traceback.
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)
