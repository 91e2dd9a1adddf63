"""A load generator that costs a small share of a core, since it shares the machine with what it measures."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import httptools

NO_REPLY = 0


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    due: float
    ended: float

    @property
    def seconds(self) -> float:
        return self.ended - self.due


def on_the_wire(request: dict[str, Any], path: str = "/v1/systemone") -> bytes:
    body = json.dumps(request).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._on_status: Callable[[int], None] | None = None
        self.is_open = True

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def send(self, message: bytes, on_status: Callable[[int], None]) -> None:
        self._on_status = on_status
        self.transport.write(message)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self.is_open = self._parser.should_keep_alive()
        self._end(self._parser.get_status_code())

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        self._end(NO_REPLY)

    def _end(self, status: int) -> None:
        on_status, self._on_status = self._on_status, None
        if on_status:
            on_status(status)


class Callers:
    """Sends each message on an idle connection, or else on a new one."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[_Connection] = []

    def __enter__(self) -> "Callers":
        return self

    def __exit__(self, *unused: object) -> None:
        for connection in self._idle:
            connection.transport.close()

    async def send(self, message: bytes, due: float | None = None) -> Reply:
        due = due or time.monotonic()
        loop = asyncio.get_running_loop()
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop()
        if self._idle:
            connection = self._idle.pop()
        else:
            _, connection = await loop.create_connection(_Connection, "127.0.0.1", self._port)
        status = loop.create_future()
        connection.send(message, status.set_result)
        reply = Reply(await status, due, time.monotonic())
        self._idle.append(connection)
        return reply

    async def at_rate(self, messages: Iterator[bytes], rate: float, seconds: float) -> list[Reply]:
        """Sends at random times and waits for no reply, as independent callers would."""
        replies: list[Reply] = []

        async def send(message: bytes, due: float) -> None:
            replies.append(await self.send(message, due))

        rng = random.Random(0)
        start = due = time.monotonic()
        async with asyncio.TaskGroup() as group:
            while (due := due + rng.expovariate(rate)) < start + seconds:
                if due > time.monotonic():
                    await asyncio.sleep(due - time.monotonic())
                group.create_task(send(next(messages), min(due, time.monotonic())))
        return replies


async def in_turn(port: int, messages: Iterable[bytes], callers: int) -> list[Reply]:
    """Each caller sends the next message once it has its answer."""
    left = iter(messages)

    async def caller(connections: Callers) -> list[Reply]:
        return [await connections.send(message) for message in left]

    with Callers(port) as connections:
        replies = list(itertools.chain(*await asyncio.gather(*(caller(connections) for _ in range(callers)))))
    statuses = {reply.status for reply in replies}
    assert statuses == {200}, statuses
    return replies
