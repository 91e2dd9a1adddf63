"""A replica as Serve deploys it, and the two calls that reach a pool through Serve's handle."""

import gc
import os
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError

from branchwise.cluster import ray_compat
from branchwise.cluster.resources import require_assigned_gpu
from branchwise.errors import BranchwiseError
from branchwise.loading.resolve import ResolvedModel
from branchwise.storage.home import home
from branchwise_serve.ingress.pool import NoReplica
from branchwise_serve.replica.replica import Replica
from branchwise_serve.settings import GC_THRESHOLD


class ReplicaActor(Replica):
    async def __init__(self, *arguments: Any) -> None:  # type: ignore[misc]
        gc.set_threshold(GC_THRESHOLD)  # first, since collections are a fifth of the imports' time
        # Beside the downloads, so that one disk keeps all that the next replica needs.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home() / "compiled"))
        require_assigned_gpu()
        ray_compat.listen_on_node_address_only()
        await super().__init__(*arguments)


async def wake_pool(handle: Any) -> None:
    """A call through the handle is what makes Serve scale a pool up from zero."""
    try:
        with suppress(RayError):  # the replica that has just died
            await handle.wake.remote()
    except DeploymentUnavailableError:
        raise NoReplica from None


async def prepare_pool(handle: Any, model: ResolvedModel) -> None:
    # One first: it wakes a pool that has scaled to zero, and a bad version troubles no other.
    faults = [await handle.prepare.remote(model)]
    if not faults[0]:
        faults = await handle.broadcast("prepare", model).results_async(return_exceptions=True)
    # An exception is a replica that has gone. Its successor reads the table.
    for fault in faults:
        if isinstance(fault, str):
            raise BranchwiseError(fault)
