"""The endpoint's speed: against bare uvicorn and `Decider`."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import uvloop

from branchwise import Decider
from branchwise.formats.decision_log import DecisionLog, read_lines
from callers import Callers, on_the_wire
from endpoints import ONE_THREAD, QUESTIONS, Server, endpoint, peer, requests, row
from timing import seconds

MANY = 64
# As many as the default queue holds for SmolLM2-135M on 2 cores.
FEW = 16
IDLE_REQUESTS = 60
# Until a replica has measured its speed, its queue is too short for that many callers.
LONG_QUEUE = "--queue-tokens=100000"
# In which the other's threads stop spinning.
PAUSE_SECONDS = 0.1
REDACT = r"--redact=EMAIL=(?<![\w.+-])[\w.+-]+@[\w.-]+"
LOGGED_REQUESTS = 4000
PACKAGES = ("platform", "pipelines", "serve_app", "cli")


def messages(count: int) -> list[bytes]:
    return list(map(on_the_wire, requests(count)))


def rate_and_cpu(server: Server, count: int) -> tuple[float, float]:
    """Returns the requests a second, and each one's milliseconds of CPU outside the model's replica."""
    batch = messages(count)
    before = server.cpu_outside_the_replicas()
    rate = server.rate(batch, MANY)
    return rate, 1000 * (server.cpu_outside_the_replicas() - before) / count


async def added_to_an_idle_request(server: Server, decider: Decider) -> float:
    """Returns the milliseconds by which the endpoint is slower than `Decider`."""
    added = []
    with Callers(server.port) as callers:
        for request in requests(IDLE_REQUESTS):
            time.sleep(PAUSE_SECONDS)
            own = seconds(lambda request=request: decider.decide(request))
            time.sleep(PAUSE_SECONDS)
            reply = await callers.send(on_the_wire(request))
            assert reply.status == 200
            added.append(reply.seconds - own)
    return 1000 * median(added)


def transport(tiny: str, repeats: int) -> Iterator[bool]:
    """A tiny backbone, so that the time is the transport's. Each server has the machine to itself."""
    decider = Decider.load(tiny)
    with endpoint(tiny, LONG_QUEUE, **ONE_THREAD) as ours:
        rate_and_cpu(ours, 750)
        rate, cost = map(median, zip(*(rate_and_cpu(ours, 3000) for _ in range(repeats)), strict=True))
        added = uvloop.run(added_to_an_idle_request(ours, decider))
        before = ours.cpu_seconds(":ingress"), time.process_time()
        ours.rate(messages(3000), MANY)
        ingress, generator = ours.cpu_seconds(":ingress") - before[0], time.process_time() - before[1]
    with peer(sys.executable, "bare_uvicorn.py") as bare:
        bare_cost = median(rate_and_cpu(bare, 10_000)[1] for _ in range(repeats))
    print(f"A tiny backbone, {MANY} callers: {rate:.0f} a second. Added to one idle request: {added:.1f} ms")
    figure = f"{cost / bare_cost:.1f}x bare uvicorn: {cost:.2f} ms against {bare_cost:.2f}"
    yield row("CPU for each request, outside the replica", figure, "8x", cost <= 8 * bare_cost)
    print(f"CPU ms a request: ingress {ingress / 3:.2f}, callers {generator / 3:.2f}")


def _share_of_decider(server: Server, model: str, batch: list[dict], callers: int) -> tuple[float, float]:
    """Returns the endpoint's rate, and that over the rate of a `Decider` with an empty cache."""
    decider = Decider.load(model)
    decider.decide(batch[0] | {"state": "Warming up."})
    in_process = len(batch) / seconds(lambda: decider.decide_many(batch))
    rate = server.rate(list(map(on_the_wire, batch)), callers)
    return rate, rate / in_process


def causal(model: str, repeats: int) -> Iterator[bool]:
    with endpoint(model) as server:
        server.rate(messages(2 * FEW), FEW)
        turns = [_share_of_decider(server, model, requests(96), FEW) for _ in range(repeats)]
    rate, share = map(median, zip(*turns, strict=True))
    yield row(f"{model}, {FEW} callers", f"{share:.0%} of Decider, {rate:.1f} a second", "90%", share >= 0.9)


def _count_logged(server: Server) -> float:
    return server.read_metric("logged_decisions_total", 'fate="written"')


def _logged_turn(server: Server, count: int) -> tuple[float, float]:
    """Returns the requests a second, and the ingress's milliseconds of CPU for each, until all are logged."""
    batch, logged, before = messages(count), _count_logged(server), server.cpu_seconds(":ingress")
    rate = server.rate(batch, MANY)
    while _count_logged(server) < logged + count:
        time.sleep(1)
    return rate, 1000 * (server.cpu_seconds(":ingress") - before) / count


def logged_rate(tiny: str, other: Path, repeats: int) -> Iterator[bool]:
    """Against another checkout, with and without a pattern. A tiny backbone makes the log's share largest."""
    theirs = {"PYTHONPATH": os.pathsep.join(str(other.resolve() / name) for name in PACKAGES)}
    for title, options in (("Logged", [LONG_QUEUE]), ("Logged and redacted", [LONG_QUEUE, REDACT])):
        with (
            tempfile.TemporaryDirectory() as folder,
            endpoint(tiny, f"--decisions={folder}/old", *options, **ONE_THREAD, **theirs) as old,
            endpoint(tiny, f"--decisions={folder}/new", *options, **ONE_THREAD) as new,
        ):
            turns: dict[Server, list[tuple[float, float]]] = {old: [], new: []}
            for server in turns:
                _logged_turn(server, LOGGED_REQUESTS // 8)
            for number in range(repeats):
                for server in (old, new)[:: (-1) ** number]:
                    turns[server].append(_logged_turn(server, LOGGED_REQUESTS))
        (old_rate, old_cost), (rate, cost) = (map(median, zip(*own, strict=True)) for own in turns.values())
        # Turn by turn, so that a change in the machine's speed cancels out.
        ratios = [after[0] / before[0] for before, after in zip(*turns.values(), strict=True)]
        figure = (
            f"{median(ratios):.1%} of {other} ({min(ratios):.0%} to {max(ratios):.0%}): {rate:.0f} a second "
            f"against {old_rate:.0f}, and {cost:.2f} ms of the ingress's CPU against {old_cost:.2f}"
        )
        yield row(f"{title}, {MANY} callers", figure, "95%", median(ratios) >= 0.95)


def with_the_log(model: str, repeats: int) -> Iterator[bool]:
    """Two endpoints take short turns on the same requests, and each goes first as often."""
    with tempfile.TemporaryDirectory() as folder:
        logging = (
            f"--decisions={folder}",
            REDACT,
            f"--explore={min(QUESTIONS)}=0.1",
        )
        with endpoint(model) as plain, endpoint(model, *logging) as logged:

            def ratio(number: int, batch: list[bytes]) -> float:
                rates = {server: server.rate(batch, FEW) for server in (plain, logged)[:: (-1) ** number]}
                return rates[logged] / rates[plain]

            ratio(0, messages(FEW))
            ratios = [ratio(number, messages(FEW)) for number in range(4 * repeats)]
        written = sum(1 for file in DecisionLog.open(folder).files("decisions") for _ in read_lines(file))
    figure = (
        f"{median(ratios):.1%} of that without ({min(ratios):.0%} to {max(ratios):.0%}), {written} logged"
    )
    is_met = median(ratios) >= 0.95 and written == FEW * (1 + len(ratios))
    yield row("Throughput with the decision log", figure, "95%", is_met)
