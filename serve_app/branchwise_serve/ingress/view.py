"""An ingress's view of the rest of the endpoint, which it renews in the background."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from branchwise_serve.control.keys import KeyFile
from branchwise_serve.control.routes import list_names
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.ingress.auth import Keys
from branchwise_serve.ingress.pool import Pool
from branchwise_serve.ingress.refusal import Refusal
from branchwise_serve.ingress.words import WordsTiers
from branchwise_serve.observability.figures import Overview, add_up
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import ServeSettings
from branchwise_serve.shared_state import (
    CONTROL,
    FIGURES,
    LEARNING,
    LIVE,
    MEMBERS,
    TABLE,
    TABLE_NUMBER,
    Control,
    IngressMember,
    ReplicaMember,
    SharedState,
)

TURN_SECONDS = 0.25
FIGURES_SECONDS = 1
HEAD_SECONDS = 5
# Long enough for a lost head to come back.
MAX_KEYS_AGE_SECONDS = 300

T = TypeVar("T")


class View:
    """The routing table, the keys and the replicas, as last read. They stand while the head is down."""

    table: RoutingTable
    names: dict[str, int]

    def __init__(
        self,
        shared_state: SharedState,
        pools: Mapping[str, Pool],
        settings: ServeSettings,
        monitor: Monitor,
    ) -> None:
        self._shared_state = shared_state
        self._pools = pools
        self._settings = settings
        # On the head it reads the file itself, so that revoking a key needs no controller.
        is_on_the_head = not settings.spread_ingresses
        self._key_file = KeyFile(settings.keys_file) if settings.keys_file and is_on_the_head else None
        self._control_written = 0.0
        self._control_seen = time.monotonic()
        self.has_sibling = False
        """Whether another ingress keeps this node's port open."""
        self._monitor = monitor
        self._member = IngressMember(*shared_state.identify())
        self.id = self._member.id
        self.keys = Keys()
        self.breaches: Mapping[str, int] = {}
        self.words = WordsTiers(monitor, lambda: self._users.total())
        self._users: Counter[int] = Counter()
        self._ingresses = 1
        self.controller_has_left = False
        """It stopped in good order, which it does only with the whole endpoint."""
        # One, so that writes arrive in order, and an outage holds no more.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shared-state")

    async def start(self) -> None:
        """Returns once the controller has written the keys."""
        # Before it reads a table, or the controller could retire a version in that table.
        self._shared_state.put(self._member.key, self._member)
        self._use(self._shared_state.read(TABLE))
        while not await self._renew():
            await asyncio.sleep(TURN_SECONDS)
        self.task = asyncio.create_task(self._keep_renewing())
        await self.words.wait_until_loaded()

    @property
    def has_stale_keys(self) -> bool:
        """Whether its keys come from a controller that has been silent for too long."""
        is_relayed = bool(self._settings.keys_file) and not self._key_file
        return is_relayed and time.monotonic() - self._control_seen > MAX_KEYS_AGE_SECONDS

    @property
    def is_ready(self) -> bool:
        """A load balancer checks a node's port, and not one of the ingresses that share it."""
        return self.has_sibling or not self._member.is_stopping

    async def announce_stop(self) -> None:
        """Of two that stop at once on a node, at least the later learns that it has no sibling."""
        self._member = replace(self._member, is_stopping=True)
        try:
            await asyncio.wait_for(self._renew(), HEAD_SECONDS)
        except (self._shared_state.outage, TimeoutError):  # the head is down
            self.has_sibling = False

    @contextmanager
    def using(self, table: RoutingTable) -> Iterator[None]:
        """Holds the table's versions. One is retired only once no request that chose it is left."""
        self._users[table.number] += 1
        try:
            yield
        finally:
            self._users[table.number] -= 1

    def _use(self, table: RoutingTable) -> None:
        self.table = table
        self.names = list_names(table.routes, self._settings.aliases)
        self.words.follow(table.routes)
        self._monitor.keep_trials([route.trial_key for route in table.routes])

    async def _on_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _exchange(self, member: IngressMember) -> tuple[dict[str, Any], RoutingTable | None]:
        if self._key_file:
            self._key_file.refresh()
        self._shared_state.put(member.key, member)
        live = self._shared_state.read_all(LIVE)
        is_stale = live[TABLE_NUMBER] > self.table.number
        return live, self._shared_state.read(TABLE) if is_stale else None

    async def _renew(self) -> bool:
        self._users = +self._users
        oldest = min(self._users, default=self.table.number)
        member = replace(self._member, oldest_table=oldest, spent=dict(self.keys.spent))
        live, table = await self._on_thread(self._exchange, member)
        if table:
            self._use(table)
        if control := live.get(CONTROL):
            self.keys.rates = control.rates
            self.breaches = control.breaches
            self.controller_has_left = MEMBERS + control.name not in live
            if control.written != self._control_written:
                self._control_written, self._control_seen = control.written, time.monotonic()
        if self._key_file:
            self.keys.rates = self._settings.key_digests | self._key_file.rates
        others = [
            entry for entry in live.values() if isinstance(entry, IngressMember) and entry.name != member.name
        ]
        self.keys.merge_totals({other.name: other.spent for other in others})
        self._ingresses = 1 + len(others)
        self.has_sibling = any(other.node == member.node and not other.is_stopping for other in others)
        replicas = [entry for entry in live.values() if isinstance(entry, ReplicaMember)]
        for name, pool in self._pools.items():
            pool.connect_to([replica for replica in replicas if replica.pool == name])
        return CONTROL in live

    async def _put_figures(self) -> None:
        await self._on_thread(self._shared_state.put, FIGURES + self._member.name, self._monitor.figures())

    async def _keep_renewing(self) -> None:
        put_at = time.monotonic()
        while True:
            await asyncio.sleep(TURN_SECONDS)
            with suppress(self._shared_state.outage):  # the head is down
                await self._renew()
                if time.monotonic() - put_at >= FIGURES_SECONDS:
                    put_at = time.monotonic()
                    await self._put_figures()

    def _read_overview(self) -> Overview:
        figures, past = add_up(self._shared_state)
        control: Control = self._shared_state.read(CONTROL)
        figures.alerts |= control.alerts
        fault = "The controller is down. Until it is back, versions stay as they are."
        living = self._shared_state.list_living()
        figures.alerts["", "controller_down"] = None if control.name in living else fault
        serving = {route.label: route.model.name for route in self.table.routes}
        replicas = {name: len(pool.replicas) for name, pool in self._pools.items()}
        learning = self._shared_state.read(LEARNING) if self._settings.learn else None
        return Overview(
            self._monitor.registry.collect(), figures, past, serving, replicas, self._ingresses, learning
        )

    async def overview(self) -> Overview:
        try:
            async with asyncio.timeout(HEAD_SECONDS):
                await self._put_figures()
                return await self._on_thread(self._read_overview)
        except (TimeoutError, self._shared_state.outage):
            raise Refusal(
                503, "unavailable", "The cluster's head, which keeps the figures, is down."
            ) from None

    async def leave(self) -> bool:
        """Returns whether it left in good order. If not, its entry stays, for the controller to report."""
        has_failed = self.task.done()
        self.task.cancel()
        await self._put_figures()
        if not has_failed:
            await self._on_thread(self._shared_state.remove, self._member.key)
        return not has_failed
