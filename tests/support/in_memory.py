"""An ingress and its replicas on one event loop, with a dictionary in place of Ray's store."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from branchwise_serve.control.routes import list_pools
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.ingress.http import Routes
from branchwise_serve.ingress.listener import Listener
from branchwise_serve.ingress.pool import Pool
from branchwise_serve.ingress.view import View
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.ports import claimable_port
from branchwise_serve.replica.replica import Replica
from branchwise_serve.shared_state import CONTROL, Control, SharedState


class InMemory(SharedState):
    outage = ConnectionError

    def __init__(self, values, name="", node=""):
        self.values = values
        self.put, self.read, self.identify = values.__setitem__, values.get, lambda: (name, node)

    def read_all(self, prefix):
        return {key: value for key, value in dict(self.values).items() if key.startswith(prefix)}


class _Replica(Replica):
    def __del__(self):
        """Only Serve awaits the real one."""


@asynccontextmanager
async def in_one_process(routes, settings):
    """Yields an endpoint with real HTTP and real links."""
    store = InMemory({}, "ingress", "127.0.0.1")
    RoutingTable(tuple(routes)).publish(store)
    store.put(CONTROL, Control("controller", settings.key_digests, {}, 1.0))
    replicas = {name: object.__new__(_Replica) for name in list_pools(routes)}
    for name, replica in replicas.items():
        await replica.__init__(name, InMemory(store.values, name, "127.0.0.1"), settings)
    monitor = Monitor(settings.log)
    pools = {name: Pool(replica.wake, settings.large_bytes) for name, replica in replicas.items()}
    view = View(store, pools, settings, monitor)
    await view.start()
    while not all(pool.replicas for pool in pools.values()):
        await asyncio.sleep(0.01)
    handler, port = Routes(view, pools, settings, monitor), claimable_port(0)
    listener = Listener(handler.respond, "127.0.0.1", port, lambda: True)
    try:
        yield SimpleNamespace(port=port, monitor=monitor, view=view, replicas=replicas)
    finally:
        await listener.close(0)
        await handler.dispatcher.remotes.close()
        if handler.traces:
            await handler.traces.close()
        if handler.decision_logger:
            await handler.decision_logger.close()
        for replica in replicas.values():
            await replica._links.drain()
