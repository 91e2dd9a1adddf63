"""What an endpoint's processes put in a store for each other, off the request path.

The store outlives each of them and needs no registry, so any of them can restart while another is down.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

TABLE = "table"
# What each ingress reads at every turn.
LIVE = "live/"
TABLE_NUMBER = f"{LIVE}table number"
CONTROL = f"{LIVE}control"
MEMBERS = f"{LIVE}members/"
# With a key for each ingress.
FIGURES = "figures/"
PAST = "past"
LEARNING = "learning"

Rates = dict[str, float | None]
"""By a key's digest: the requests that it may make each second, or None for any number."""
Alerts = dict[tuple[str, str], str | None]
"""By route and reason: the message, or None if all is well."""


@dataclass(frozen=True)
class Member:
    """A process of the endpoint. It removes its entry when it stops in good order."""

    role: ClassVar[str] = "controller"
    name: str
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
    written: float
    """By the head's clock, so others look only at whether it changes."""
    breaches: Mapping[str, int] = field(default_factory=dict)
    """By a question's key, how often an audit has found a student's promise broken."""


class SharedState(Protocol):
    """One endpoint's values. Each call may wait for the head, so an ingress makes them on a thread."""

    outage: type[Exception]
    """What a call raises while the head is down."""

    def put(self, key: str, value: Any) -> None: ...

    def read(self, key: str) -> Any:
        """Returns the value, or None if there is none."""

    def read_all(self, prefix: str) -> dict[str, Any]: ...

    def keys(self, prefix: str) -> list[str]: ...

    def remove(self, key: str) -> None: ...

    def identify(self) -> tuple[str, str]:
        """Returns this process's name and its node's address, as a `Member` takes them."""

    def list_living(self) -> set[str]:
        """Returns the names of the processes that are alive."""
