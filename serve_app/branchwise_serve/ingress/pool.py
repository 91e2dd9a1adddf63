"""An ingress's connections to the replicas of one pool."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Sequence

from branchwise.loading.resolve import ResolvedModel
from branchwise.model.rendering import Query
from branchwise_serve.ingress.affinity import CacheRouter, affinity
from branchwise_serve.link import PING_SECONDS, Link
from branchwise_serve.messages import DRAINING, QUEUE_FULL, BrokenReplica, ReplicaRequest, Reply
from branchwise_serve.shared_state import ReplicaMember

# Requests in one replica's hands. So many that its limit in tokens is usually met first.
MAX_IN_FLIGHT = 4096
MAX_WAITING = 1024
# Each reply gives the free capacity. With no reply for this long, the replica is asked again.
CAPACITY_SECONDS = 0.5
WAKING_SECONDS = 0.5
# A replica that misses this many pings is frozen. Counted, not timed, since the ingress may stall too.
MISSED_PINGS = 15


class NoReplica(Exception):
    """No replica is running, and none will come."""


class Connection:
    """The requests that this ingress has in one replica's hands."""

    def __init__(self, id: str, link: Link, large_bytes: int) -> None:
        self.id = id
        self.load = 0
        """Their bytes."""
        self.is_usable = True
        self.stays = False
        """Whether to go on using a replica that is draining, which waits until the ingress hangs up."""
        self._link = link
        self._large_bytes = large_bytes
        self._numbers = itertools.count()
        self._in_flight: dict[int, asyncio.Future[Reply]] = {}
        self._small_bytes = 0
        self._capacity = math.inf
        self._capacity_until = -math.inf

    def refuses(self, size: int) -> bool:
        """Returns whether it is full. Large requests queue apart, and only the replica can tell."""
        is_full = self._small_bytes >= self._capacity and time.monotonic() < self._capacity_until
        return len(self._in_flight) >= MAX_IN_FLIGHT or (is_full and size <= self._large_bytes)

    async def ask(self, job: ReplicaRequest) -> Reply:
        number = next(self._numbers)
        self._in_flight[number] = waiting = asyncio.get_running_loop().create_future()
        small_bytes = job.size if job.size <= self._large_bytes else 0
        self.load += job.size
        self._small_bytes += small_bytes
        self._link.send((number, job))
        try:
            return await waiting
        except asyncio.CancelledError:
            self._link.send((number, None))
            raise
        finally:
            del self._in_flight[number]
            self.load -= job.size
            self._small_bytes -= small_bytes
            self._close_if_done()

    async def receive(self) -> None:
        """Hands out the replies, until the connection ends."""
        watching = asyncio.create_task(self._hang_up_on_silence())
        try:
            async for number, reply, capacity in self._link.messages():
                self._capacity = capacity
                self._capacity_until = time.monotonic() + CAPACITY_SECONDS
                if (reply == DRAINING and not self.stays) or isinstance(reply, BrokenReplica):
                    self.is_usable = False
                    self._close_if_done()
                waiting = self._in_flight.get(number)
                if waiting and not waiting.done():
                    waiting.set_result(reply)
        finally:
            watching.cancel()
            self.is_usable = False
            self._link.close()
            for waiting in self._in_flight.values():
                if not waiting.done():
                    waiting.set_result(BrokenReplica())

    async def _hang_up_on_silence(self) -> None:
        missed = 0
        while missed < MISSED_PINGS:
            frames = self._link.frames
            await asyncio.sleep(PING_SECONDS)
            missed = missed + 1 if self._link.frames == frames else 0
        self._link.abort()

    def _close_if_done(self) -> None:
        if not (self.is_usable or self._in_flight):
            self._link.close()


class Pool:
    """Sends a request to the best replica that is not full, and wakes a pool that has none."""

    def __init__(self, start_replica: Callable[[], Awaitable[None]], large_bytes: int) -> None:
        """`start_replica` asks for one, and raises `NoReplica` if none will come."""
        self._start_replica = start_replica
        self._large_bytes = large_bytes
        self._router = CacheRouter()
        self._connections: dict[str, Connection] = {}
        self._connecting: dict[str, asyncio.Task[None]] = {}
        self._has_changed = asyncio.Event()
        self._waking: asyncio.Task[None] | None = None
        self._waiting = 0
        self._is_closing = False

    @property
    def replicas(self) -> list[Connection]:
        return [connection for connection in self._connections.values() if connection.is_usable]

    def refuses(self, size: int) -> bool:
        """Returns whether every replica would refuse this many bytes."""
        replicas = self.replicas
        return bool(replicas) and all(replica.refuses(size) for replica in replicas)

    def connect_to(self, members: Sequence[ReplicaMember]) -> None:
        for member in members:
            if member.id not in self._connecting:
                self._connecting[member.id] = asyncio.create_task(self._stay_connected(member))

    async def _stay_connected(self, member: ReplicaMember) -> None:
        try:
            if link := await Link.dial(member.node, member.port, member.secret):
                self._connections[member.id] = connection = Connection(member.id, link, self._large_bytes)
                self._has_changed.set()
                await connection.receive()
        finally:
            self._connections.pop(member.id, None)
            del self._connecting[member.id]

    async def ask(self, model: ResolvedModel, job: ReplicaRequest) -> Reply:
        while not self.replicas:
            if self._waiting >= MAX_WAITING:
                return QUEUE_FULL
            await self._wait_for_a_replica()
        if not job.states:  # it joins no queue
            return await self.replicas[0].ask(job)
        refused_by = []
        while True:
            replicas = self.replicas
            free = [one for one in replicas if one not in refused_by and not one.refuses(job.size)]
            if not free:
                return QUEUE_FULL
            chosen = free[0]
            if len(replicas) > 1:
                loads = {one.id: one.load for one in free}
                prefix = affinity(model, Query(job.states[0], job.request.questions))
                chosen = self._connections[self._router.choose(loads, prefix, job.size)]
            reply = await chosen.ask(job)
            if reply != QUEUE_FULL:
                return reply
            refused_by.append(chosen)

    def start_waking(self) -> asyncio.Task[None]:
        if self._waking is None or self._waking.done():
            self._waking = asyncio.create_task(self._wake())
            self._waking.add_done_callback(lambda task: task.cancelled() or task.exception())  # none may wait
        return self._waking

    async def _wait_for_a_replica(self) -> None:
        if self._is_closing:
            raise NoReplica
        self._waiting += 1
        try:
            await asyncio.shield(self.start_waking())
        finally:
            self._waiting -= 1

    async def _wake(self) -> None:
        self._has_changed.clear()
        if self.replicas or self._is_closing:
            return
        tasks = map(asyncio.create_task, (self._has_changed.wait(), self._ask_for_a_replica()))
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        for task in done:
            task.result()

    async def _ask_for_a_replica(self) -> None:
        await self._start_replica()
        await asyncio.sleep(WAKING_SECONDS)

    def hold_replicas(self) -> None:
        """The ingress is stopping. If the replicas are too, they must first answer its last requests."""
        for connection in self._connections.values():
            connection.stays = True

    def stop_waiting(self) -> None:
        """The whole endpoint is stopping, so no new replica will come."""
        self._is_closing = True
        self._has_changed.set()
