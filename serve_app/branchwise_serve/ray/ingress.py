"""One ingress, from its start to its stop."""

import asyncio
import gc
from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from branchwise.cluster import ray_compat
from branchwise.cluster.ray_compat import RayStore
from branchwise_serve.ingress.certificate import Certificate
from branchwise_serve.ingress.http import Routes
from branchwise_serve.ingress.listener import LAME_DUCK_SECONDS, Listener
from branchwise_serve.ingress.pool import Pool
from branchwise_serve.ingress.status import describe_endpoint
from branchwise_serve.ingress.view import View
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.ray import deploys
from branchwise_serve.ray.replica import wake_pool
from branchwise_serve.settings import GC_THRESHOLD, ServeSettings

# For a load balancer to see its check fail, and to send its calls to other nodes.
UNREADY_SECONDS = 15


class Ingress:
    """The deployment that takes HTTP requests, on a port that it opens itself."""

    async def __init__(  # type: ignore[misc]
        self, shared_state: RayStore, pools: Mapping[str, Any], controller: Any, settings: ServeSettings
    ) -> None:
        """`controller` is given only so that Serve deploys it."""
        ray_compat.listen_on_node_address_only()
        self._shared_state = shared_state
        self._is_spread = settings.spread_ingresses
        certificate = None
        if settings.tls_cert and settings.tls_key:
            certificate = Certificate(settings.tls_cert, settings.tls_key)
        monitor = Monitor(settings.log)
        self._pools = {
            name: Pool(partial(wake_pool, handle), settings.large_bytes) for name, handle in pools.items()
        }
        self._view = View(shared_state, self._pools, settings, monitor)
        await self._view.start()
        routes = Routes(self._view, self._pools, settings, monitor)
        self._listener = None
        if settings.port:
            self._listener = Listener(
                routes.respond, settings.host, settings.port, lambda: self._view.is_ready, certificate
            )
        self._routes = routes
        gc.set_threshold(GC_THRESHOLD)
        gc.freeze()  # or a full collection would stall every caller, to scan what the imports made

    async def __call__(self, http: Request) -> Response:
        """For a Serve configuration that leaves the proxy on, as Ray does by default."""
        return await self._routes.respond(http)

    async def shared_state(self) -> RayStore:
        return self._shared_state

    async def status(self) -> dict[str, Any]:
        return await describe_endpoint(self._view)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"load": self._routes.pace.load()}

    async def check_health(self) -> None:
        for part in (self._view, self._listener, self._routes.decision_logger):
            if part and part.task.done():
                part.task.result()

    async def __del__(self) -> None:
        """Serve awaits this. It answers the requests in hand, and then closes the decision log."""
        if not hasattr(self, "_routes"):  # it did not start
            return
        for pool in self._pools.values():
            pool.hold_replicas()
        if self._listener:
            await self._view.announce_stop()
            is_leaving_node = self._is_spread and not self._view.has_sibling
            closing = asyncio.create_task(
                self._listener.close(UNREADY_SECONDS if is_leaving_node else LAME_DUCK_SECONDS)
            )
            while not closing.done():
                await asyncio.wait([closing], timeout=0.5)
                if self._view.controller_has_left:
                    for pool in self._pools.values():
                        pool.stop_waiting()
        await self._routes.dispatcher.remotes.close()
        if decision_logger := self._routes.decision_logger:
            await decision_logger.close()
        if traces := self._routes.traces:
            await traces.close()
        if await self._view.leave():
            await asyncio.to_thread(deploys.remove_if_deleted, self._shared_state)
