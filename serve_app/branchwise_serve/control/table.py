"""The routing table: which versions answer, and which others the replicas must still hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from branchwise.loading.resolve import ResolvedModel
from branchwise_serve.control.routes import Route
from branchwise_serve.shared_state import TABLE, TABLE_NUMBER, SharedState


@dataclass(frozen=True)
class Spare:
    """A version on its way in or out."""

    model: ResolvedModel
    since: int
    """From this table on, it is held only for requests that chose it by an earlier one."""


@dataclass(frozen=True)
class RoutingTable:
    """Every change makes a new table, with the next number. Only the controller publishes them."""

    routes: tuple[Route, ...]
    number: int = 1
    spares: Mapping[tuple[str, str], Spare] = field(default_factory=dict)
    """By pool and serving key."""

    def list_versions(self, pool: str) -> dict[str, tuple[ResolvedModel, bool]]:
        """Returns by key each version that the pool may hold, and whether a new replica must load it."""
        versions = {
            key: (spare.model, False) for (held_by, key), spare in self.spares.items() if held_by == pool
        }
        held = [holding for route in self.routes for holding in route.held_by_pool() if holding[0] == pool]
        serving_last = sorted(held, key=lambda holding: holding[2])
        return versions | {model.serving_key: (model, is_serving) for _, model, is_serving in serving_last}

    def publish(self, shared_state: SharedState) -> None:
        shared_state.put(TABLE, self)
        shared_state.put(TABLE_NUMBER, self.number)
