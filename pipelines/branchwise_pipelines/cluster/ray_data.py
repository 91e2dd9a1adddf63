"""Inputs as a Ray data set of chunks: each file is read by one task, and any worker can take a chunk.

A chunk is one Arrow row that holds its rows as JSON text. As structs they would lose their keys' order, and
could not differ in shape.
"""

import json
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow
import ray

from branchwise.cluster.resources import Capacity
from branchwise.cluster.session import Cluster
from branchwise.rows.row import Row
from branchwise_pipelines.tables.inputs import Input

CHUNK_BYTES = 2**20
# Reading is light. Asking for less than a CPU also keeps Ray from fusing the next step into the reader.
_READER_CPUS = 0.25
# Small files share a task, which costs far more to start than one of them does to read.
_READ_TASKS_A_CORE = 8


class Chunk(NamedTuple):
    """Consecutive rows of one input, with the input's index and the chunk's number within it."""

    input: int
    number: int
    rows: list[Row]


def _batched(rows: Iterable[Row], max_rows: int) -> Iterator[str]:
    """Yields chunks as JSON text. Their bounds depend on the rows alone, so a scoring job can resume."""
    batch: list[str] = []
    size = 0
    for row in rows:
        # The flag is left out where it is false, so that a stored scoring job finds its chunks again.
        batch.append(json.dumps(row if row.may_hide_rows else row[:3]))
        size += len(batch[-1])
        if len(batch) == max_rows or size >= CHUNK_BYTES:
            yield ",".join(batch)
            batch = []
            size = 0
    if batch:
        yield ",".join(batch)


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


def _is_never_done(index: int, number: int) -> bool:
    return False


def list_chunks(
    inputs: Sequence[Input],
    chosen: Iterable[int],
    max_rows: int,
    is_done: Callable[[int, int], bool] = _is_never_done,
) -> Iterator[pyarrow.Table]:
    for index in chosen:
        for number, rows in enumerate(_batched(inputs[index].rows(), max_rows)):
            if not is_done(index, number):
                yield pyarrow.table({"input": [index], "number": [number], "rows": [f"[{rows}]"]})


def read_chunks(
    inputs: Sequence[Input],
    chosen: Sequence[int],
    max_rows: int,
    block_bytes: int,
    is_done: Callable[[int, int], bool] = _is_never_done,
) -> Any:
    """Returns a data set of the chosen inputs' chunks. `block_bytes` holds for its later steps too."""

    def read(batch: dict[str, Any]) -> Iterator[pyarrow.Table]:
        yield from list_chunks(inputs, (chosen[position] for position in batch["id"]), max_rows, is_done)

    dataset = numbered(len(chosen))
    dataset.context.target_max_block_size = block_bytes
    readers = ray.data.TaskPoolStrategy(size=max(1, Cluster.current().cores()))
    return dataset.map_batches(read, batch_size=None, num_cpus=_READER_CPUS, compute=readers)


def parse_chunks(batch: pyarrow.Table) -> Iterator[Chunk]:
    for chunk in batch.to_pylist():
        yield Chunk(chunk["input"], chunk["number"], [Row(*row) for row in json.loads(chunk["rows"])])


def actor_pool(actors: int | None, asker: str = "--actors") -> dict[str, Any]:
    """Returns Ray Data's options for a pool of actors that each hold a model, once there is room."""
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
