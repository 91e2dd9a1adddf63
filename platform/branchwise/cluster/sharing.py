"""Checking, before a job starts, that what its nodes must share is shared."""

import os

import ray

from branchwise.cluster.resources import live_nodes, on_node
from branchwise.cluster.session import Cluster
from branchwise.errors import InputError
from branchwise.storage.home import home
from branchwise.storage.location import Location


def _has_other_nodes() -> bool:
    """A head that runs no model will have some, even if none has started yet."""
    cluster = Cluster.current()
    return not cluster.is_embedded and (len(live_nodes()) > 1 or not cluster.cores())


def require_shared(place: Location, setting: str, is_only_read: bool = False) -> None:
    """`setting` is what the user would change."""
    if not is_only_read:
        place.check_is_writable()
    if not (place.is_path and _has_other_nodes()):
        return
    with place.probe() as mark:
        look, nodes = ray.remote(lambda: os.path.exists(mark.location)), live_nodes()  # noqa: PTH110
        seen = ray.get([look.options(**on_node(node["NodeID"])).remote() for node in nodes])
    if not all(seen) or (len(nodes) == 1 and place == Location.at(home())):
        raise InputError(
            f"The cluster's nodes do not share {place}. Set {setting} to a URI such as s3://bucket/folder, "
            "or to a disk that they all mount."
        )


def require_tracking_server() -> None:
    if _has_other_nodes() and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError("The cluster's nodes share no registry. Set MLFLOW_TRACKING_URI on every node.")
