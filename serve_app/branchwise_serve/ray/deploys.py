"""Removing a deploy's values from Ray's store, which would otherwise keep them for the cluster's life."""

import time

from ray import serve

from branchwise.cluster.ray_compat import RayStore
from branchwise_serve.settings import APP_NAME
from branchwise_serve.shared_state import MEMBERS, ReplicaMember

PORTS = RayStore(f"{APP_NAME}-ports")
"""By application, the port that its ingresses open."""
_DEPLOYS = RayStore(f"{APP_NAME}-deploys")
"""By the name of a deploy's state: its application, and when it was registered."""


def register(state: RayStore, application: str, port: int | None) -> None:
    if not _DEPLOYS.read(state.name):
        _DEPLOYS.put(state.name, (application, time.time()))
        PORTS.put(application, port)


def _remove(state: RayStore) -> None:
    for key in state.keys(""):
        state.remove(key)
    _DEPLOYS.remove(state.name)


def _is_in_use(state: RayStore) -> bool:
    """A replica does not count: it writes nothing more, and has no requests once the ingresses have gone."""
    members = state.read_all(MEMBERS).values()
    names = {member.name for member in members if not isinstance(member, ReplicaMember)}
    return bool(names & state.list_living())


def remove_replaced(state: RayStore) -> None:
    """Removes the state of the application's earlier deploys, once their processes have ended."""
    deploys = _DEPLOYS.read_all("")
    application, started = deploys.get(state.name, (None, 0))
    for name, (its_application, its_start) in deploys.items():
        if its_application == application and its_start < started and not _is_in_use(RayStore(name)):
            _remove(RayStore(name))


def remove_all(application: str) -> None:
    """Removes what is left of an application that has been deleted."""
    for name, (its_application, _) in _DEPLOYS.read_all("").items():
        if its_application == application:
            _remove(RayStore(name))
    PORTS.remove(application)


def remove_if_deleted(state: RayStore) -> None:
    """For a process that has stopped. The last of a deleted application takes the state with it."""
    name = serve.get_replica_context().app_name
    application = serve.status().applications.get(name)
    if (application is None or application.status == "DELETING") and not _is_in_use(state):
        remove_replaced(state)
        _remove(state)
        PORTS.remove(name)
