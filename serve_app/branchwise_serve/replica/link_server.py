"""A replica's end of its connections to the ingresses."""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from branchwise_serve.link import PING_SECONDS, Link, make_tls_context
from branchwise_serve.messages import DRAINING, Failed, ReplicaRequest, Reply
from branchwise_serve.settings import BYTES_A_TOKEN

# Once the queue is this full, each ingress is told how much it may send, and refuses the rest itself.
CROWDED = 0.1
# They fill the queue only so far, since its size moves with the replica's measured speed.
AIMED_AT = 0.9
_DRAINING = None, DRAINING, 0


async def _keep_pinging(link: Link) -> None:
    while True:
        await asyncio.sleep(PING_SECONDS)
        link.ping()


class LinkServer:
    """Answers each request as soon as it can, in any order, and drops those whose caller has gone."""

    def __init__(
        self,
        decide: Callable[[ReplicaRequest], Awaitable[Reply]],
        queue: Callable[[], tuple[int, int]],
        large_bytes: int,
    ) -> None:
        """`queue` returns the tokens in the queue for small requests, and the most that it holds."""
        self._decide = decide
        self._queue = queue
        self._large_bytes = large_bytes
        self.secret = secrets.token_bytes(32)
        self._links: dict[Link, int] = {}
        """With the bytes of each one's small requests."""

    async def listen(self, host: str) -> int:
        """Returns the port."""
        self._server = await asyncio.start_server(self._serve, host, 0, ssl=make_tls_context(is_server=True))
        return int(self._server.sockets[0].getsockname()[1])

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = await Link.accept(reader, writer, self.secret)
        if link is None:
            return
        if not self._server.is_serving():
            link.send(_DRAINING)
        self._links[link] = 0
        in_flight: dict[int, asyncio.Task[None]] = {}

        async def answer(number: int, job: ReplicaRequest) -> None:
            try:
                with self._holding(link, job.size):
                    reply = await self._decide(job)
            except Exception as error:
                reply = Failed(repr(error)[:500])
            link.send((number, reply, self._compute_capacity(link)))
            in_flight.pop(number, None)

        pinging = asyncio.create_task(_keep_pinging(link))
        try:
            async for number, job in link.messages():
                if job is not None:
                    in_flight[number] = asyncio.create_task(answer(number, job))
                elif number in in_flight:
                    in_flight.pop(number).cancel()
        finally:
            pinging.cancel()
            del self._links[link]
            link.close()
            for task in in_flight.values():
                task.cancel()

    @contextmanager
    def _holding(self, link: Link, size: int) -> Iterator[None]:
        size = size if size <= self._large_bytes else 0
        self._links[link] += size
        try:
            yield
        finally:
            if link in self._links:
                self._links[link] -= size

    def _compute_capacity(self, link: Link) -> float:
        """Returns the bytes of small requests that this ingress may have here."""
        tokens, capacity = self._queue()
        if tokens < CROWDED * capacity:
            return math.inf
        bytes_a_token = max(BYTES_A_TOKEN, sum(self._links.values()) / tokens)
        # Its own, and an equal share of what is free, or of the excess.
        free = bytes_a_token * (AIMED_AT * capacity - tokens)
        return max(1, self._links.get(link, 0) + free / max(1, len(self._links)))

    def stop_taking_requests(self) -> None:
        """Each ingress hangs up once it has its last answer."""
        if self._server.is_serving():
            self._server.close()
            for link in self._links:
                link.send(_DRAINING)

    async def drain(self) -> None:
        self.stop_taking_requests()
        while self._links:
            await asyncio.sleep(0.05)
