"""What the endpoint's port does with each kind of connection, on real sockets and without Ray."""

import asyncio
import re
import select
import socket
import time
from contextlib import asynccontextmanager, suppress

import pytest
import uvloop
from starlette.responses import PlainTextResponse

from branchwise_serve.ingress import listener
from branchwise_serve.ingress.call import ARRIVED
from branchwise_serve.ingress.listener import Listener
from branchwise_serve.ports import claimable_port

GET = b"GET /%s HTTP/1.1\r\nHost: a\r\n\r\n"


async def respond(request):
    if request.url.path == "/slow":
        await asyncio.sleep(2.5)
    return PlainTextResponse(f"{time.monotonic() - request.scope[ARRIVED]:.3f}.")


@asynccontextmanager
async def listening(respond=respond, port=None):
    port = port or claimable_port(0)
    server = Listener(respond, "127.0.0.1", port, lambda: True)
    try:
        async with asyncio.timeout(60):
            yield port
    finally:
        await server.close()


async def exchange(port, sent):
    """Returns all that arrives before the server hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(sent)
    with suppress(ConnectionResetError):
        return await reader.read()
    return b""


def test_idle_and_half_sent_connections_are_closed_and_a_slow_answer_is_not(monkeypatch):
    monkeypatch.setattr(listener, "READING_SECONDS", 0.3)
    monkeypatch.setattr(listener, "KEEP_ALIVE_SECONDS", 1)
    unread = b"POST / HTTP/1.1\r\nContent-Length: 100\r\n\r\nhalf"

    async def trickle(port):
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nA: ")
        with pytest.raises(ConnectionError):
            while True:
                writer.write(b"a")
                await writer.drain()
                await asyncio.sleep(0.05)

    async def run():
        async with listening() as port:
            sent = (b"", b"GET / HT", GET % b"", GET % b"" + b"GET", unread, GET % b"slow")
            *replies, _ = await asyncio.gather(*(exchange(port, one) for one in sent), trickle(port))
        return [reply.count(b"200 OK") for reply in replies]

    assert asyncio.run(run()) == [0, 0, 1, 1, 1, 1]


def test_endless_headers_are_refused():
    async def run():
        async with listening() as port:
            return await exchange(port, b"GET / HTTP/1.1\r\nA: " + b"a" * 2**21 + b"\r\n\r\n")

    assert b"200 OK" not in asyncio.run(run())


def test_a_wait_in_the_kernel_counts_as_waiting():
    async def run():
        async with listening() as port:
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(GET % b"")
                time.sleep(0.5)  # as a loop that is behind would
                reader, _ = await asyncio.open_connection(sock=connection)
                await reader.readuntil(b"\r\n\r\n")
                return float(await reader.readexactly(5))

    assert asyncio.run(run()) > 0.45


def test_a_caller_who_is_still_sending_gets_the_refusal_and_then_its_close():
    async def run():
        async with listening() as port:
            head = b"POST / HTTP/1.1\r\nConnection: close\r\nContent-Length: 20000000\r\n\r\n"
            return await exchange(port, head + bytes(20_000_000))

    assert b"200 OK" in asyncio.run(run())


def test_an_old_connection_is_closed_by_a_reply(monkeypatch):
    monkeypatch.setattr(listener, "CONNECTION_SECONDS", 0.2)

    async def run():
        async with listening() as port:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.sleep(1)
            writer.write(GET % b"")
            return await reader.read()

    assert b"connection: close" in asyncio.run(run())


def test_listeners_share_a_port_and_one_that_stops_answers_what_it_has():
    def named(name):
        async def answer(request):
            await asyncio.sleep(2)
            return PlainTextResponse(name)

        return answer

    async def run():
        async with listening(named("1")) as port:
            async with listening(named("2"), port):
                last = b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n"
                replies = asyncio.gather(*(exchange(port, last) for _ in range(40)))
                await asyncio.sleep(0.3)
            return {reply[-1:] for reply in await replies}

    assert asyncio.run(run()) == {b"1", b"2"}


POST = b"POST / HTTP/1.1\r\nContent-Length: 4\r\n\r\nbody"


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_caller_who_half_closes_gets_each_reply_and_one_who_has_gone_costs_no_more_work(run):
    fates = []

    async def slow_echo(request):
        try:
            body = await request.body()
            await asyncio.sleep(30 if body == b"gone" else 0.1)
        except asyncio.CancelledError:
            fates.append("cancelled")
            raise
        return PlainTextResponse(body)

    async def half_close(port, sent):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(sent)
        writer.write_eof()
        reply = await reader.read()
        writer.close()
        return reply

    async def scenario():
        async with listening(slow_echo) as port:
            one, old, two = [
                await half_close(port, sent) for sent in (POST, POST.replace(b"1.1", b"1.0"), POST * 2)
            ]
            whole = rb"HTTP/1.1 200 OK\r\n[^H]*?\r\n\r\nbody"
            assert re.fullmatch(whole, one) and re.fullmatch(whole, old) and re.fullmatch(whole * 2, two)
            assert not fates
            assert await half_close(port, POST[:-1]) == await half_close(port, b"") == b""
            fates.clear()
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(POST.replace(b"body", b"gone"))
                await asyncio.sleep(0.2)
            while not fates:
                await asyncio.sleep(0.01)

    run(scenario())


def test_a_post_that_offers_http_2_keeps_its_body():
    async def echo(request):
        return PlainTextResponse(await request.body())

    async def run():
        offer = b"POST / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 4\r\n\r\nbody"
        last = b"POST / HTTP/1.1\r\nConnection: close\r\nContent-Length: 4\r\n\r\nlast"
        async with listening(echo) as port:
            return await exchange(port, offer + offer + last)

    assert re.findall(rb"\r\n\r\n(.{4})", asyncio.run(run())) == [b"body", b"body", b"last"]


def test_a_burst_of_connections_is_accepted_in_few_turns_of_the_loop():
    async def run():
        async with listening() as port:
            await exchange(port, b"GET / HTTP/1.0\r\n\r\n")
            burst = [socket.create_connection(("127.0.0.1", port)) for _ in range(200)]
            burst[-1].sendall(GET % b"")
            turns = 0
            while not select.select(burst[-1:], [], [], 0)[0]:
                turns += 1
                await asyncio.sleep(0)
            for connection in burst:
                connection.close()
            return turns

    assert uvloop.run(run()) < 50
