"""Checking, before a job starts, that what its nodes must share is shared."""

import os

import ray

from branchwise.cluster.resources import live_nodes, on_node
from branchwise.cluster.session import Cluster
from branchwise.errors import InputError
from branchwise.storage.home import home
from branchwise.storage.location import Location


def _has_other_nodes() -> bool:
    """Whether the cluster has other nodes. A head that runs no model will, even if none has started yet."""
    cluster = Cluster.current()
    return not cluster.is_embedded and (len(live_nodes()) > 1 or not cluster.cores())


def require_shared(location: Location, setting: str) -> None:
    """Refuses a location that the nodes do not share. `setting` is what the user would change."""
    location.check_is_writable()
    if not (location.is_path and _has_other_nodes()):
        return
    with location.probe() as mark:
        look = ray.remote(lambda: os.path.exists(mark.location))  # noqa: PTH110
        nodes = live_nodes()
        seen = ray.get([look.options(**on_node(node["NodeID"])).remote() for node in nodes])
    if not all(seen) or (len(nodes) == 1 and location == Location.at(home())):
        raise InputError(
            f"The cluster's nodes do not share {location}. "
            f"Set {setting} to a URI such as s3://bucket/folder, or to a disk that they all mount."
        )


def require_tracking_server() -> None:
    if _has_other_nodes() and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError("The cluster's nodes share no registry. Set MLFLOW_TRACKING_URI on every node.")
