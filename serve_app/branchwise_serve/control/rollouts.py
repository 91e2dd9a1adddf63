"""Following aliases and canaries in the registry, off the request path."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from branchwise.artifacts.ref import VersionRef
from branchwise.errors import BranchwiseError
from branchwise.formats.decision_log import DecisionLog
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.storage.location import Location
from branchwise_serve.control.routes import Route, approved_version
from branchwise_serve.control.table import RoutingTable, Spare
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import ServeSettings
from branchwise_serve.shared_state import TABLE, SharedState

if TYPE_CHECKING:
    from branchwise.registry.aliases import Aliases

RETRY_SECONDS = 60
REGISTRY_SECONDS = 15
LOADING_SECONDS = 1800

Loader = Callable[[ResolvedModel], Awaitable[None]]
"""Has every running replica of one pool load a version, or raises."""


class Rollouts:
    """Keeps each route in step with its alias and canary, and switches only to a version that is ready."""

    def __init__(
        self,
        shared_state: SharedState,
        loaders: Mapping[str, Loader],
        settings: ServeSettings,
        monitor: Monitor,
    ) -> None:
        self._shared_state = shared_state
        self._loaders = loaders
        self._settings = settings
        self._monitor = monitor
        self.table: RoutingTable = shared_state.read(TABLE)
        self.table.publish(shared_state)  # an earlier controller may have died halfway through that
        self._arriving: dict[str, set[tuple[str, str]]] = defaultdict(set)
        """By route, the spares that it is loading."""
        self._failures: dict[str, tuple[float, str]] = {}
        self._registry: Any = None
        self._reads: dict[int, asyncio.Future[Aliases]] = {}
        self.tasks = [
            asyncio.create_task(self._follow(number))
            for number, route in enumerate(self.table.routes)
            if route.alias
        ]

    def _publish(self, **changes: Any) -> None:
        self.table = replace(self.table, number=self.table.number + 1, **changes)
        self.table.publish(self._shared_state)

    def _add_spares(self, held: Iterable[tuple[str, ResolvedModel]]) -> dict[tuple[str, str], Spare]:
        more = {(pool, model.serving_key): Spare(model, self.table.number + 1) for pool, model in held}
        return {**self.table.spares, **more}

    def retire(self, oldest_table: int) -> None:
        """Lets go of the versions that no request can have chosen, given the oldest table in use."""
        arriving = set().union(*self._arriving.values())
        spares = self.table.spares
        kept = {key: spare for key, spare in spares.items() if key in arriving or spare.since > oldest_table}
        if len(kept) < len(spares):
            self._publish(spares=kept)

    def _read(self, name: str) -> "Aliases":
        from branchwise.registry.aliases import Aliases
        from branchwise.registry.versions import Registry

        self._registry = self._registry or Registry()
        return Aliases(self._registry, name)

    async def _follow(self, number: int) -> None:
        while True:
            route = self.table.routes[number]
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
        route = self.table.routes[number]
        name = route.model.manifest.name
        alias = str(route.alias)
        alert = self._monitor.alert
        approved = approved_version(aliases, alias)
        holder = aliases.holders.get(alias)
        fault = f"The alias names version {holder}, with no record of the gate or --force."
        alert(route.label, "not_gated", fault if holder and approved != holder else None)
        alert(route.label, "alias_missing", None if holder else "The alias has been deleted.")

        model, for_model = await self._ready(
            route, "load_failed", VersionRef(name, approved) if approved else None
        )
        tried, for_tried = await self._ready(
            route, "canary_failed", VersionRef(name, trial.version) if trial else None
        )
        model = model or route.model
        known = {**route.larger, **for_model, **for_tried}
        larger = {held.uri: known[held.uri] for held in (model, tried) if held and held.uri in known}
        changed = replace(route, model=model, trial=trial if tried else None, tried=tried, larger=larger)
        fault = "The larger model shares the small one's replicas. To scale them apart, restart."
        is_shared = model.uri in larger and not route.larger_pool
        alert(route.label, "shared_replicas", fault if is_shared else None)
        if changed != route:
            routes = list(self.table.routes)
            routes[number] = replace(changed, since=self.table.number + 1)
            leaving = [(pool, held) for pool, held, _ in route.held_by_pool()]
            self._publish(routes=tuple(routes), spares=self._add_spares(leaving))
            canary = tried.name if tried else None
            self._monitor.log("rollout", route=route.label, model=changed.model.name, canary=canary)
        self._arriving.pop(route.label, None)

    async def _ready(
        self, route: Route, reason: str, ref: VersionRef | None
    ) -> tuple[ResolvedModel | None, dict[str, ResolvedModel]]:
        """Returns that version, once every running replica of the pool has loaded, warmed and probed it.

        A model that it escalates to is made ready too, and returned under the version's URI.
        """
        uri = str(ref) if ref else None
        model = next((held for held in (route.model, route.tried) if held and held.uri == uri), None)
        larger_by_uri = {}
        fault = None
        if uri and not model:
            failed_at, fault = self._failures.get(uri, (-RETRY_SECONDS, None))
            if fault is None or time.monotonic() - failed_at >= RETRY_SECONDS:
                try:
                    async with asyncio.timeout(LOADING_SECONDS):
                        arriving = await asyncio.to_thread(fetch_model, uri)
                        if larger := await asyncio.to_thread(arriving.larger):
                            await self._load(route, route.escalation_pool, larger)
                            larger_by_uri[uri] = larger
                        await self._load(route, route.pool, arriving)
                        model = arriving
                        fault = None
                    self._failures.pop(uri, None)
                except Exception as error:
                    fault = f"{uri} cannot be served. {str(error) or type(error).__name__}"
                    self._failures[uri] = time.monotonic(), fault
        self._monitor.alert(route.label, reason, fault)
        return model, larger_by_uri

    async def _load(self, route: Route, pool: str, model: ResolvedModel) -> None:
        decisions = self._settings.decisions
        # Only for new patterns, so that a failing store seldom holds up a rollback.
        if decisions and not model.redaction.items() <= route.model.redaction.items():
            await asyncio.to_thread(DecisionLog(Location(decisions.location)).learn_patterns, model.redaction)
        self._arriving[route.label].add((pool, model.serving_key))
        self._publish(spares=self._add_spares([(pool, model)]))
        await self._loaders[pool](model)
