"""A replica's end of its connections to the ingresses."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from branchwise_serve.link import Link
from branchwise_serve.messages import DRAINING, Failed, ReplicaRequest, Reply


class LinkServer:
    """Answers each request as soon as it can, in any order, and drops those whose caller has gone."""

    def __init__(self, decide: Callable[[ReplicaRequest], Awaitable[Reply]]) -> None:
        self._decide = decide
        self.secret = secrets.token_bytes(32)
        self._links: set[Link] = set()

    async def listen(self, host: str) -> int:
        """Returns the port."""
        self._server = await asyncio.start_server(self._serve, host, 0)
        return int(self._server.sockets[0].getsockname()[1])

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = await Link.accept(reader, writer, self.secret)
        if link is None:
            return
        if not self._server.is_serving():
            link.send((None, DRAINING))
        self._links.add(link)
        in_hand: dict[int, asyncio.Task[None]] = {}

        async def answer(number: int, job: ReplicaRequest) -> None:
            try:
                reply = await self._decide(job)
            except Exception as error:
                reply = Failed(repr(error)[:500])
            link.send((number, reply))
            in_hand.pop(number, None)

        try:
            async for number, job in link.messages():
                if job is not None:
                    in_hand[number] = asyncio.create_task(answer(number, job))
                elif number in in_hand:
                    in_hand.pop(number).cancel()
        finally:
            self._links.remove(link)
            link.close()
            for task in in_hand.values():
                task.cancel()

    def stop_taking_requests(self) -> None:
        """Each ingress hangs up once it has its last answer."""
        if self._server.is_serving():
            self._server.close()
            for link in self._links:
                link.send((None, DRAINING))

    async def drain(self) -> None:
        self.stop_taking_requests()
        while self._links:
            await asyncio.sleep(0.05)
