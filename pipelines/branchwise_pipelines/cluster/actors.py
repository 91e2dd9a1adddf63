"""Answering batches in a pool of actors that each hold a model."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import pyarrow
import ray

from branchwise.cluster.resources import require_assigned_gpu
from branchwise_pipelines.cluster.ray_data import as_result, quieten_ray_data, read_results


class _Actor:
    def __init__(self, load: Callable[[], Any], answer: Callable[[Any, Any], Any]) -> None:
        self._load = load
        self._answer = answer

    @cached_property
    def _model(self) -> Any:
        """The model, loaded at first use: in the constructor, Ray would hide why it cannot be."""
        require_assigned_gpu()
        return self._load()

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        return as_result(self._answer(self._model, pickle.loads(block["result"][0].as_py())))


def answer_in_actors(
    load: Callable[[], Any], answer: Callable[[Any, Any], Any], batches: Iterable[Any], pool: dict[str, Any]
) -> Iterator[Any]:
    """Yields `answer(load(), batch)` for each batch, as soon as it is there. `pool` is from `actor_pool`."""
    quieten_ray_data()
    # Each row is a whole batch. On a GPU, Ray refuses to go without a `batch_size`.
    answered = ray.data.from_arrow(list(map(as_result, batches))).map_batches(
        _Actor, fn_constructor_args=(load, answer), batch_size=1, batch_format="pyarrow", **pool
    )
    return read_results(answered)
