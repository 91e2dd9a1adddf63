"""Following aliases and canaries in the registry, off the request path."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from branchwise.artifacts.ref import VersionRef
from branchwise.errors import BranchwiseError
from branchwise.lifecycle.resolve import ResolvedModel, fetch_model
from branchwise_serve.control.canary import Comparison
from branchwise_serve.control.routes import Route, approved_version, names_of
from branchwise_serve.messages import SharedState
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import ServeSettings

if TYPE_CHECKING:
    from branchwise.registry.aliases import Aliases

ROUTES = "routes"
RETRY_SECONDS = 60
REGISTRY_SECONDS = 15
LOADING_SECONDS = 1800


def publish(
    shared_state: SharedState, routes: Sequence[Route], more: Sequence[tuple[str, ResolvedModel]] = ()
) -> None:
    """Posts the routes, and each pool's versions, to the shared state.

    `more` are versions that a pool may hold but need not load: those on their way in or out.
    """
    for pool in {route.pool for route in routes}:
        pool_routes = [route for route in routes if route.pool == pool]
        wanted = {model.uri: (model, False) for model_pool, model in more if model_pool == pool}
        wanted |= {route.tried.uri: (route.tried, False) for route in pool_routes if route.tried}
        wanted |= {route.model.uri: (route.model, True) for route in pool_routes}
        shared_state.post(pool, wanted)
    shared_state.post(ROUTES, list(routes))


class Controller:
    """Keeps each route in step with its alias and canary, and switches only to a version that is ready."""

    def __init__(
        self, shared_state: SharedState, pools: Mapping[str, Any], settings: ServeSettings, monitor: Monitor
    ) -> None:
        self._shared_state = shared_state
        self._pools = pools
        self._settings = settings
        self._monitor = monitor
        self.routes: list[Route] = shared_state.read(ROUTES)
        self.names = names_of(self.routes, settings.aliases)
        self.comparisons: dict[str, Comparison] = defaultdict(Comparison)
        """The comparison of each canary with its holder, by the route's label."""
        self._users: Counter[str] = Counter()
        self._in_transit: dict[str, tuple[str, ResolvedModel]] = {}
        self._failures: dict[str, tuple[float, str]] = {}
        self._reads: dict[int, asyncio.Future[Aliases]] = {}
        self.tasks = [
            asyncio.create_task(self._follow(number))
            for number, route in enumerate(self.routes)
            if route.alias
        ]

    @contextmanager
    def using(self, route: Route) -> Iterator[None]:
        """Holds the route's versions. One is retired only once no request that chose it is left."""
        uris = [model.uri for model in (route.model, route.tried) if model]
        self._users.update(uris)
        try:
            yield
        finally:
            self._users.subtract(uris)

    @cached_property
    def _registry(self) -> Any:
        from branchwise.registry.versions import Registry

        return Registry()

    def _read(self, name: str) -> "Aliases":
        from branchwise.registry.aliases import Aliases

        return Aliases(self._registry, name)

    async def _follow(self, number: int) -> None:
        while True:
            route = self.routes[number]
            # A hung call is waited for again, so that an outage holds one thread and not one for each poll.
            if number not in self._reads:
                self._reads[number] = asyncio.ensure_future(
                    asyncio.to_thread(self._read, route.model.manifest.name)
                )
            done, _ = await asyncio.wait([self._reads[number]], timeout=REGISTRY_SECONDS)
            try:
                if not done:
                    raise BranchwiseError(f"It has not answered for {REGISTRY_SECONDS} s.")
                aliases = self._reads.pop(number).result()
                trial = aliases.canary(str(route.alias))
            except Exception as error:
                self._monitor.alert(route.label, "registry_down", f"The registry cannot be read. {error}")
            else:
                self._monitor.alert(route.label, "registry_down", None)
                await self._catch_up(number, aliases, trial)
            await asyncio.sleep(self._settings.poll_seconds)

    async def _catch_up(self, number: int, aliases: "Aliases", trial: Any) -> None:
        route = self.routes[number]
        name = route.model.manifest.name
        alias = str(route.alias)
        alert = self._monitor.alert
        approved = approved_version(aliases, alias)
        holder = aliases.holders.get(alias)
        fault = f"The alias names version {holder}, with no record of the gate or --force."
        alert(route.label, "not_gated", fault if holder and approved != holder else None)
        alert(route.label, "alias_missing", None if holder else "The alias has been deleted.")

        model = await self._ready(route, "load_failed", VersionRef(name, approved) if approved else None)
        tried = await self._ready(route, "canary_failed", VersionRef(name, trial.version) if trial else None)
        changed = replace(route, model=model or route.model, trial=trial if tried else None, tried=tried)
        if changed != route:
            for outgoing in (route.model, route.tried):
                if outgoing:
                    self._in_transit[outgoing.uri] = route.pool, outgoing
            self.routes[number] = changed
            self.names = names_of(self.routes, self._settings.aliases)
            self.comparisons.pop(route.label, None)
            self._monitor.changed(
                route.label, route.model.name, changed.model.name, tried.name if tried else None
            )
        # Another route's newcomer counts as in use while it loads.
        in_transit = {uri: entry for uri, entry in self._in_transit.items() if self._users[uri]}
        if changed != route or len(in_transit) < len(self._in_transit):
            self._in_transit = in_transit
            publish(self._shared_state, self.routes, list(in_transit.values()))

    async def _ready(self, route: Route, reason: str, ref: VersionRef | None) -> ResolvedModel | None:
        """Returns that version, once every running replica of the pool has loaded, warmed and probed it."""
        uri = str(ref) if ref else None
        model = next((held for held in (route.model, route.tried) if held and held.uri == uri), None)
        fault = None
        if uri and not model:
            failed_at, fault = self._failures.get(uri, (-RETRY_SECONDS, None))
            if fault is None or time.monotonic() - failed_at >= RETRY_SECONDS:
                self._users[uri] += 1
                try:
                    async with asyncio.timeout(LOADING_SECONDS):
                        model = await self._load(route.pool, uri)
                        fault = None
                    self._failures.pop(uri, None)
                except Exception as error:
                    fault = f"{uri} cannot be served. {str(error) or type(error).__name__}"
                    self._failures[uri] = time.monotonic(), fault
                finally:
                    self._users[uri] -= 1
        self._monitor.alert(route.label, reason, fault)
        return model

    async def _load(self, pool: str, uri: str) -> ResolvedModel:
        model = await asyncio.to_thread(fetch_model, uri)
        handle = self._pools[pool]
        self._in_transit[uri] = pool, model
        publish(self._shared_state, self.routes, list(self._in_transit.values()))
        # One first: it wakes a pool that has scaled to zero, and a bad version troubles no other.
        faults = [await handle.prepare.remote(model)]
        if not faults[0]:
            faults = await handle.broadcast("prepare", model).results_async(return_exceptions=True)
        # An exception is a replica that has gone. Its successor reads the shared state.
        for fault in faults:
            if isinstance(fault, str):
                raise BranchwiseError(fault)
        return model
