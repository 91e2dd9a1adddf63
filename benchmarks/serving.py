"""`make bench-serve`: the endpoint against `Decider`, under overload, beside a huge request, and logging.

The endpoint and its callers share the machine's cores. It exits with status 1 if a target is missed.
"""

import argparse
import asyncio
import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import median

import numpy as np
import psutil

from branchwise import Decider
from branchwise.formats.decision_log import DecisionLog, read_lines
from branchwise_pipelines.recipe.schema import SMALL_BACKBONE
from branchwise_serve.app import claimable_port
from branchwise_serve.client.bench import Load
from timing import seconds
from workloads import questions, words

# As many as the default queue holds on 2 cores.
CALLERS = 16
RNG = random.Random(0)
QUESTIONS = questions(RNG, 3)


def requests(count: int) -> list[dict]:
    return [{"model": "jev-latest", "state": words(RNG, 40), "questions": QUESTIONS} for _ in range(count)]


@contextmanager
def endpoint(model: str, *options: str) -> Iterator[tuple[str, psutil.Process]]:
    port = claimable_port(0)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "branchwise_cli",
            "serve",
            model,
            f"--port={port}",
            f"--log={folder}/log",
            *options,
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                next(line for line in process.stderr if "Serving at" in line)
                yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
            finally:
                process.terminate()


def mebibytes(command: psutil.Process) -> float:
    total = 0
    for child in command.children(recursive=True):
        with suppress(psutil.Error):
            total += (usage := child.memory_info()).rss - usage.shared
    return total / 2**20


def row(what: str, figure: str, target: str, is_met: bool) -> bool:
    print(f"| {what} | {figure} | {target}: {'met' if is_met else 'MISSED'} |", flush=True)
    return is_met


async def with_callers(url: str, batch: list[dict], callers: int) -> list[float]:
    load = Load(url, None, batch, is_cached=True)
    left = iter(batch)
    times = []

    async def caller(session) -> None:
        for _ in left:
            status, taken, text = await load.send(session)
            assert status == 200, text
            times.append(taken)

    async with load.session() as session:
        await asyncio.gather(*(caller(session) for _ in range(callers)))
    return times


def against_decider(url: str, decider: Decider, repeats: int) -> tuple[list[bool], float]:
    def both(batch: list[dict]) -> tuple[float, float]:
        return seconds(lambda: decider.decide_many(batch)), seconds(
            lambda: asyncio.run(with_callers(url, batch, CALLERS))
        )

    def one_of_each(batch: list[dict]) -> tuple[float, float]:
        """Each after a pause, in which the other's threads stop spinning."""
        time.sleep(0.25)
        own = seconds(lambda: decider.decide(batch[0]))
        time.sleep(0.25)
        return own, asyncio.run(with_callers(url, batch, 1))[0]

    both(requests(24))
    rounds = [both(requests(96)) for _ in range(repeats)]
    ratio = median(own / served for own, served in rounds)
    rate = 96 / median(served for _, served in rounds)
    pairs = [one_of_each(requests(1)) for _ in range(40)]
    added = 1000 * median(served - own for own, served in pairs)
    own = 1000 * median(own for own, _ in pairs)
    return [
        row(
            f"Throughput with {CALLERS} callers",
            f"{ratio:.0%} of Decider's, {rate:.1f} a second",
            "85%",
            ratio >= 0.85,
        ),
        row("One idle request", f"{added:+.1f} ms on {own:.0f}", "15 ms", added < 15),
    ], rate


async def overloaded(url: str, command: psutil.Process, capacity: float) -> list[bool]:
    load = Load(url, None, requests(500), is_cached=False)
    memory = []
    async with load.session() as session:
        flood = asyncio.create_task(load.at_rate(session, 10 * capacity, 60))
        while not flood.done():
            await asyncio.wait([flood], timeout=10)
            memory.append(await asyncio.to_thread(mebibytes, command))
        after = await load.at_rate(session, capacity / 2, 5)
    statuses = Counter(status for status, *_ in flood.result())
    refusals = [1000 * taken for status, taken, _ in flood.result() if status == 529]
    middle, tail = np.percentile(refusals, [50, 99])
    growth = memory[-1] / memory[1] - 1
    answered = sum(status == 200 for status, *_ in after)
    return [
        row(
            "10x for a minute", f"statuses {dict(statuses)}", "only 200 and 529", set(statuses) == {200, 529}
        ),
        row(
            "Its refusals",
            f"median {middle:.0f} ms, p99 {tail:.0f}, longest {max(refusals):.0f}",
            "100 ms",
            tail < 100,
        ),
        row(
            "Its memory, from 20 s to the end", f"{growth:+.1%} of {memory[1]:.0f} MiB", "flat", growth < 0.03
        ),
        row(
            "At half capacity straight after",
            f"{answered} of {len(after)} answered",
            "all",
            answered == len(after),
        ),
    ]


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


def with_the_log(model: str, repeats: int) -> list[bool]:
    """Two endpoints take short turns on the same requests, and each goes first as often."""
    with tempfile.TemporaryDirectory() as folder:
        logging = (
            f"--decisions={folder}",
            r"--redact=EMAIL=(?<![\w.+-])[\w.+-]+@[\w.-]+",
            f"--explore={min(QUESTIONS)}=0.1",
        )
        with endpoint(model) as (plain, _), endpoint(model, *logging) as (logged, _):

            def ratio(number: int, batch: list[dict]) -> float:
                taken = {
                    url: seconds(lambda: asyncio.run(with_callers(url, batch, CALLERS)))  # noqa: B023
                    for url in (plain, logged)[:: (-1) ** number]
                }
                return taken[plain] / taken[logged]

            ratio(0, requests(CALLERS))
            ratios = [ratio(number, requests(CALLERS)) for number in range(8 * repeats)]
        written = sum(1 for file in DecisionLog.open(folder).files("decisions") for _ in read_lines(file))
    figure = (
        f"{median(ratios):.1%} of that without ({min(ratios):.0%} to {max(ratios):.0%}), {written} logged"
    )
    is_met = median(ratios) >= 0.95 and written == CALLERS * (1 + len(ratios))
    return [row("Throughput with the decision log", figure, "95%", is_met)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"base:{SMALL_BACKBONE}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip", choices=["overload", "huge", "log"], nargs="+", default=[])
    arguments = parser.parse_args()
    psutil.cpu_times_percent()
    # A cache that is soon full, or its growth would hide whether anything else grows.
    with endpoint(arguments.model, "--cache-mb=64") as (url, command):
        met, capacity = against_decider(url, Decider.load(arguments.model, cache_mb=64), arguments.repeats)
        if "overload" not in arguments.skip:
            met += asyncio.run(overloaded(url, command, capacity)) + asyncio.run(monstrous(url))
        if "huge" not in arguments.skip:
            met += asyncio.run(beside_a_huge_one(url, 65_000))
    if "log" not in arguments.skip:
        met += with_the_log(arguments.model, arguments.repeats)
    print(f"The host withheld {psutil.cpu_times_percent().steal:.1f}% of the cores' time.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
