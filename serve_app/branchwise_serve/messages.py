"""What the ingress and the replicas tell each other."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from branchwise.cluster import ray_compat
from branchwise.contract.requests import Request

BYTES_A_TOKEN = 4
LOST_DECISIONS = "lost decisions"


@dataclass(frozen=True)
class ReplicaRequest:
    """A valid request on its way to a replica, with what the router needs to choose one."""

    model: str
    """The version's URI."""
    request: Request
    size: int
    """The bytes of its body, which stand in for its tokens until they are counted."""
    affinity: int
    """Equal for requests that could use each other's cache entries."""
    is_mirror: bool = False
    avoid: frozenset[str] = frozenset()
    """The replicas that have said that they are broken."""


@dataclass(frozen=True)
class Answered:
    """A replica's response, with what the ingress logs and measures of it."""

    body: str
    winners: list[str]
    top_probabilities: list[tuple[str, float]]
    """Each answer's top probability, with its question's type."""
    warnings: list[str]
    question_warnings: list[str]
    input_tokens: int
    seconds: Mapping[str, float]
    """The time taken, by phase."""
    pack_requests: int
    pack_fill: float
    computed_tokens: float
    reused_tokens: float
    """This and the one before are the request's even share of its pack's."""
    replica: str
    queued_tokens: int


@dataclass(frozen=True)
class Refused:
    """A replica's refusal. It is returned, not raised: Serve would log it as the replica's failure."""

    reason: Literal["max_tokens_exceeded", "queue_full", "expired"]
    message: str


@dataclass(frozen=True)
class BrokenReplica:
    """The reply of a broken replica, in the seconds before Serve replaces it."""

    replica: str


QUEUE_FULL = Refused("queue_full", "The queue is full. Try again shortly.")


class SharedState:
    """Values in Ray's own store, which outlive any replica and need no registry."""

    def __init__(self, name: str) -> None:
        self._name = name

    def post(self, key: str, value: Any) -> None:
        ray_compat.store_value(self._name, key, pickle.dumps(value))

    def read(self, key: str) -> Any:
        """Returns the value, or None if nothing was posted."""
        value = ray_compat.stored_value(self._name, key)
        return pickle.loads(value) if value else None
