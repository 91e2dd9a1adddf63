"""Clearing up after processes that have ended, and reporting those that did not mean to."""

from datetime import UTC, datetime

from branchwise_serve.control.table import RoutingTable
from branchwise_serve.observability.figures import Past
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.shared_state import FIGURES, MEMBERS, PAST, Member, SharedState


def sweep(shared_state: SharedState, table: RoutingTable, monitor: Monitor) -> list[Member]:
    """Returns the living members."""
    # Read first: whatever had an entry by then, and is not alive afterwards, has ended.
    members: list[Member] = list(shared_state.read_all(MEMBERS).values())
    with_figures = [key.removeprefix(FIGURES) for key in shared_state.keys(FIGURES)]
    living = shared_state.list_living()
    for member in members:
        if member.name not in living and shared_state.read(member.key):
            loss = {"role": member.role, "id": member.id, "node": member.node}
            monitor.log("process_lost", **loss)
            past: Past = shared_state.read(PAST) or Past()
            past.add_loss(loss | {"time": datetime.now(UTC).isoformat(timespec="seconds")})
            shared_state.put(PAST, past)
            shared_state.remove(member.key)
    for name in with_figures:
        if name not in living:
            past = shared_state.read(PAST) or Past()
            past.take_over(
                name, shared_state.read(FIGURES + name), [route.trial_key for route in table.routes]
            )
            shared_state.put(PAST, past)
            shared_state.remove(FIGURES + name)
    return [member for member in members if member.name in living]
