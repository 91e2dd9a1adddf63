"""This worker's rank among the others. A process that has joined no group is the only worker."""

from typing import TypeVar

import torch.distributed as dist

Key = TypeVar("Key")
Value = TypeVar("Value")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_lead() -> bool:
    return rank() == 0


def from_every_worker(value: Value) -> list[Value]:
    """Returns each worker's value, in rank order. Every worker must call it."""
    values = [value] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def merge_from_workers(share: dict[Key, Value]) -> dict[Key, Value]:
    """Returns every worker's entries together. Every worker must call it."""
    return {key: value for part in from_every_worker(share) for key, value in part.items()}
