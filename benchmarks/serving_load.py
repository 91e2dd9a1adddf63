"""The endpoint under too much: overload, monstrous bodies, a huge request, and a burst."""

import asyncio
import gzip
import itertools
import json
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np
import uvloop

from branchwise.loading.loaded import collector_paused
from branchwise_serve.client.bench import Load
from branchwise_serve.client.http import call
from branchwise_serve.settings import ServeSettings
from callers import Callers
from endpoints import RNG, Server, endless_messages, endpoint, requests, row
from workloads import words

OVERLOAD = 3
OVERLOAD_SECONDS = 60
QUEUE_SECONDS = ServeSettings().queue_seconds


async def _flooded(server: Server, title: str, messages: Iterator[bytes], capacity: float) -> list[bool]:
    before = set(server.processes("ServeReplica"))
    memory = []
    with Callers(server.port) as callers:
        start = time.monotonic()
        flood = asyncio.create_task(callers.at_rate(messages, OVERLOAD * capacity, OVERLOAD_SECONDS))
        while not flood.done():
            await asyncio.wait([flood], timeout=10)
            memory.append(await asyncio.to_thread(server.mebibytes))
        after = await callers.at_rate(messages, capacity / 2, 5)
    replies = flood.result()
    statuses = Counter(reply.status for reply in replies)
    in_time = sum(reply.status == 200 and reply.ended <= start + OVERLOAD_SECONDS for reply in replies)
    share = in_time / OVERLOAD_SECONDS / capacity
    longest = max(reply.seconds for reply in replies)
    middle, tail = np.percentile([1000 * reply.seconds for reply in replies if reply.status == 529], [50, 99])
    growth = memory[-1] / memory[1] - 1
    lost = len(before - set(server.processes("ServeReplica")))
    answered = sum(reply.status == 200 for reply in after)
    title = f"{title} at {OVERLOAD}x its {capacity:.1f} a second"
    return [
        row(title, f"statuses {dict(statuses)}", "only 200 and 529", set(statuses) == {200, 529}),
        row("Its answers", f"{share:.0%} of capacity", "70%", share > 0.7),
        # Stricter than the promise, which adds the request's own pass.
        row("Its longest wait", f"{longest:.1f} s", f"{QUEUE_SECONDS:g} s", longest <= QUEUE_SECONDS),
        row("Its refusals", f"median {middle:.0f} ms, p99 {tail:.0f}", "100 ms", tail < 100),
        row("Its processes replaced", f"{lost} of {len(before)}", "none", bool(before) and not lost),
        row("Its memory, from 20 s on", f"{growth:+.1%} of {memory[1]:.0f} MiB", "flat", growth < 0.03),
        row(
            "At half capacity after it", f"{answered} of {len(after)} answered", "all", answered == len(after)
        ),
    ]


def overloaded(title: str, model: str, count: int, callers: int, **variables: str) -> list[bool]:
    """Capacity is the rate at which that many callers get that many answers."""
    messages = endless_messages()
    # A cache that is soon full, or its growth would hide whether anything else grows.
    with endpoint(model, "--cache-mb=64", **variables) as server:
        server.rate(list(itertools.islice(messages, count // 4)), callers)
        capacity = server.rate(list(itertools.islice(messages, count)), callers)
        with collector_paused():  # or the callers' own pauses would count as the endpoint's
            return uvloop.run(_flooded(server, title, messages, capacity))


def scale_up(model: str, callers: int) -> None:
    """Times a burst, until the second replica has a process, and until an ingress can use it."""

    async def burst(server: Server) -> None:
        messages = endless_messages()
        start = time.monotonic()
        with Callers(server.port) as connections:
            is_over = False

            async def caller() -> None:
                while not is_over:
                    if (await connections.send(next(messages))).status != 200:
                        await asyncio.sleep(0.5)

            sending = asyncio.gather(*(caller() for _ in range(callers)))
            while len(await asyncio.to_thread(server.processes, ":model-")) < 2:
                await asyncio.sleep(0.5)
            started = time.monotonic() - start
            while (await asyncio.to_thread(call, f"{server.url}/status"))["models"][0]["replicas"] < 2:
                await asyncio.sleep(0.5)
            warm = time.monotonic() - start
            is_over = True
            await sending
        print(f"A second replica started {started:.1f} s after a burst, and was warm at {warm:.1f}.")

    with endpoint(model, "--max-replicas=2") as server:
        time.sleep(10)
        uvloop.run(burst(server))


def hostile(model: str) -> list[bool]:
    with endpoint(model) as server:
        return asyncio.run(monstrous(server.url)) + asyncio.run(beside_a_huge_one(server.url, 65_000))


async def monstrous(url: str) -> list[bool]:
    bodies = {
        "64 MiB": (b" " * 2**26, {}),
        "10 million brackets deep": (b"[" * 10**7, {}),
        "1 GiB in 1 MiB of gzip": (gzip.compress(b" " * 2**24) * 64, {"Content-Encoding": "gzip"}),
    }
    met = []
    for name, (body, headers) in bodies.items():
        async with Load(url, None, [], True).session() as session:
            started = time.monotonic()
            async with session.post(f"{url}/v1/systemone", data=body, headers=headers) as reply:
                taken = time.monotonic() - started
                met.append(
                    row(
                        f"A body of {name}",
                        f"{reply.status} in {1000 * taken:.0f} ms",
                        "1 s",
                        taken < 1 and reply.status < 500,
                    )
                )
    return met


async def beside_a_huge_one(url: str, tokens: int) -> list[bool]:
    many = {f"q{n}": {"type": "noul", "instructions": words(RNG, 100)} for n in range((tokens - 520) // 107)}
    huge = Load(url, None, [{"model": "jev-latest", "state": words(RNG, 500), "questions": many}], True)
    small = Load(url, None, requests(50), is_cached=False)
    replies = []
    async with huge.session(reply_seconds=900) as session:
        running = asyncio.create_task(huge.send(session))
        while not running.done():
            replies.append(await small.send(session))
    status, taken, text = running.result()
    assert status == 200, text
    used = json.loads(text)["usage"]["input_tokens"]
    longest = max(taken for _, taken, _ in replies)
    answered = sum(status == 200 for status, *_ in replies)
    figure = f"{answered} of {len(replies)} answered in its {taken:.0f} s, the slowest in {longest:.1f} s"
    return [row(f"Small requests beside one of {used:,} tokens", figure, "all", answered == len(replies) > 1)]
