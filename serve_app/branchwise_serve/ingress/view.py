"""An ingress's view of the rest of the endpoint, which it renews in the background."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ray.exceptions import RayError

from branchwise.cluster import ray_compat
from branchwise_serve.control.routes import names_of
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.ingress.auth import Keys
from branchwise_serve.ingress.body import Refusal
from branchwise_serve.ingress.pool import Pool
from branchwise_serve.observability.figures import Overview, add_up
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.shared_state import (
    CONTROL,
    FIGURES,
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

T = TypeVar("T")


class View:
    """The routing table, the keys and the replicas, as last read. They stand while the head is down."""

    table: RoutingTable
    names: dict[str, int]

    def __init__(
        self,
        shared_state: SharedState,
        pools: Mapping[str, Pool],
        aliases: Mapping[str, str],
        monitor: Monitor,
    ) -> None:
        self._shared_state = shared_state
        self._pools = pools
        self._aliases = aliases
        self._monitor = monitor
        self._member = IngressMember(*ray_compat.actor_name_and_node())
        self.id = self._member.id
        self.keys = Keys()
        self._users: Counter[int] = Counter()
        self._ingresses = 1
        self.controller_has_left = False
        """It stopped in good order, which it does only with the whole endpoint."""
        # One, so that posts arrive in order, and an outage holds no more.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shared-state")

    async def start(self) -> None:
        """Returns once the controller has posted the keys."""
        # Before it reads a table, or the controller could retire a version in that table.
        self._shared_state.post(self._member.key, self._member)
        self._use(self._shared_state.read(TABLE))
        while not await self._renew():
            await asyncio.sleep(TURN_SECONDS)
        self.task = asyncio.create_task(self._keep_renewing())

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
        self.names = names_of(table.routes, self._aliases)
        self._monitor.keep_trials([route.trial_key for route in table.routes])

    async def _on_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _exchange(self, member: IngressMember) -> tuple[dict[str, Any], RoutingTable | None]:
        self._shared_state.post(member.key, member)
        live = self._shared_state.read_all(LIVE)
        is_stale = live[TABLE_NUMBER] > self.table.number
        return live, self._shared_state.read(TABLE) if is_stale else None

    async def _renew(self) -> bool:
        self._users = +self._users
        oldest = min(self._users, default=self.table.number)
        member = IngressMember(self._member.name, self._member.node, oldest, dict(self.keys.spent))
        live, table = await self._on_thread(self._exchange, member)
        if table:
            self._use(table)
        if CONTROL in live:
            self.keys.rates = live[CONTROL].rates
            self.controller_has_left = MEMBERS + live[CONTROL].name not in live
        others = [
            post for post in live.values() if isinstance(post, IngressMember) and post.name != member.name
        ]
        self.keys.hear_of({other.name: other.spent for other in others})
        self._ingresses = 1 + len(others)
        replicas = [post for post in live.values() if isinstance(post, ReplicaMember)]
        for name, pool in self._pools.items():
            pool.connect_to([replica for replica in replicas if replica.pool == name])
        return CONTROL in live

    async def _post_figures(self) -> None:
        await self._on_thread(self._shared_state.post, FIGURES + self._member.name, self._monitor.figures())

    async def _keep_renewing(self) -> None:
        posted_at = time.monotonic()
        while True:
            await asyncio.sleep(TURN_SECONDS)
            with suppress(RayError):  # the head is down
                await self._renew()
                if time.monotonic() - posted_at >= FIGURES_SECONDS:
                    posted_at = time.monotonic()
                    await self._post_figures()

    def _read_overview(self) -> Overview:
        figures, past = add_up(self._shared_state)
        control: Control = self._shared_state.read(CONTROL)
        figures.alerts |= control.alerts
        fault = "The controller is down. Until it is back, versions and keys stay as they are."
        figures.alerts["", "controller_down"] = None if control.name in ray_compat.living_actors() else fault
        serving = {route.label: route.model.name for route in self.table.routes}
        replicas = {name: len(pool.replicas) for name, pool in self._pools.items()}
        return Overview(self._monitor.registry.collect(), figures, past, serving, replicas, self._ingresses)

    async def overview(self) -> Overview:
        try:
            async with asyncio.timeout(HEAD_SECONDS):
                await self._post_figures()
                return await self._on_thread(self._read_overview)
        except (TimeoutError, RayError):
            raise Refusal(
                503, "unavailable", "The cluster's head, which keeps the figures, is down."
            ) from None

    async def leave(self) -> None:
        has_failed = self.task.done()
        self.task.cancel()
        await self._post_figures()
        if not has_failed:
            await self._on_thread(self._shared_state.remove, self._member.key)
