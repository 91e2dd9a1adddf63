"""What an endpoint's processes post for each other in Ray's own store, off the request path.

The store outlives each of them and needs no registry, so any of them can restart while another is down.
"""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from branchwise.cluster import ray_compat

TABLE = "table"
# What each ingress reads at every turn.
LIVE = "live/"
TABLE_NUMBER = f"{LIVE}table number"
CONTROL = f"{LIVE}control"
MEMBERS = f"{LIVE}members/"
# With a key for each ingress.
FIGURES = "figures/"
PAST = "past"

Rates = dict[str, float | None]
"""By a key's digest: the requests that it may make each second, or None for any number."""
Alerts = dict[tuple[str, str], str | None]
"""By route and reason: the message, or None if all is well."""


@dataclass(frozen=True)
class Member:
    """A process of the endpoint. It removes its post when it stops in good order."""

    role: ClassVar[str] = "controller"
    name: str
    """Its Ray actor's."""
    node: str

    @property
    def id(self) -> str:
        return self.name.rpartition("#")[-1]

    @property
    def key(self) -> str:
        return MEMBERS + self.name


@dataclass(frozen=True)
class ReplicaMember(Member):
    """A warm replica, and how to reach it."""

    role: ClassVar[str] = "replica"
    pool: str
    port: int
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class IngressMember(Member):
    """An ingress, and what the other processes must know of it."""

    role: ClassVar[str] = "ingress"
    oldest_table: int = 0
    """No request in its hands chose a version by an earlier table."""
    spent: Mapping[str, int] = field(default_factory=dict)
    """By digest, the requests that it has ever admitted for each key with a rate limit."""
    is_stopping: bool = False


@dataclass(frozen=True)
class Control:
    """The controller's latest word, apart from the routing table."""

    name: str
    rates: Rates
    alerts: Alerts
    posted: float
    """By the head's clock, so others look only at whether it changes."""


class SharedState:
    """One endpoint's values. Each call waits for the head, so an ingress makes them on a thread."""

    def __init__(self, name: str) -> None:
        self.name = name

    def post(self, key: str, value: Any) -> None:
        ray_compat.store_value(self.name, key, pickle.dumps(value))

    def read(self, key: str) -> Any:
        """Returns the value, or None if nothing was posted."""
        value = ray_compat.stored_value(self.name, key)
        return pickle.loads(value) if value else None

    def keys(self, prefix: str) -> list[str]:
        return ray_compat.stored_keys(self.name, prefix)

    def read_all(self, prefix: str) -> dict[str, Any]:
        values = ray_compat.stored_values(self.name, self.keys(prefix))
        return {key: pickle.loads(value) for key, value in values.items()}

    def remove(self, key: str) -> None:
        ray_compat.delete_value(self.name, key)

    def clear(self) -> None:
        for key in self.keys(""):
            self.remove(key)
