"""The causal engine against llama.cpp and another checkout, and beside a busy process."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from branchwise import Decider
from branchwise.model.compute import suited_precisions
from llama_cpp import LlamaCpp
from timing import Process, seconds, verdict
from workloads import WORKLOADS, Requests, cold

STATE_TOKENS = 512
MIN_OVER_LLAMA = 3.5
FULL = "int8 with a full cache"
SMALL_CACHE_MB = 32
MAX_SLOWDOWN = 2.3
MIN_ROW_SECONDS = 10
SOURCES = ("benchmarks", "platform", "pipelines", "serve_app", "cli")
# It uses only what every checkout has, and each writes its own checkpoint.
TIMER = """
import json, pathlib, sys, tempfile
from contenders import Branchwise
from timing import seconds
with tempfile.TemporaryDirectory() as scratch:
    decider = Branchwise(sys.argv[1], pathlib.Path(scratch)).decider
    print(json.dumps(sys.modules["branchwise"].__file__), flush=True)
    for requests in map(json.loads, sys.stdin):
        print(seconds(lambda: decider.decide_many(requests)), flush=True)
"""


def against_llama_cpp(
    checkpoint: Path, backbone: str, programs: Path, work: Path, repeats: int
) -> Iterator[bool]:
    """Our time also covers tokenising, a question and its answer. Both sides take the best of three."""
    peer = LlamaCpp(programs, backbone, STATE_TOKENS, work)
    deciders = {each: Decider.load(checkpoint, precision=each) for each in suited_precisions()}
    rng, requests = random.Random(0), cold(STATE_TOKENS, 1)

    def best(decider: Decider) -> float:
        return min(seconds(lambda: decider.decide_many(requests(rng))) for _ in range(3))

    # Until a cache is full, each new state waits for the system to give it memory. This one soon is.
    deciders[FULL] = Decider.load(checkpoint, precision="int8", cache_mb=SMALL_CACHE_MB)
    best(deciders[FULL])
    turns = [(peer.seconds(), {name: best(each) for name, each in deciders.items()}) for _ in range(repeats)]
    print(f"\nA cold {STATE_TOKENS}-token state, in tokens a second")
    their_rate = STATE_TOKENS / median(theirs for theirs, _ in turns)
    print(f"  llama.cpp Q8_0 {their_rate:,.0f} ({' '.join(peer.settings)})")
    taken = {name: median(ours[name] for _, ours in turns) for name in deciders}
    for name in taken:
        print(f"  Branchwise {name} {STATE_TOKENS / taken[name]:,.0f}")
    for name in ("int8", FULL):
        yield verdict(
            f"Over llama.cpp, {name}", [theirs / ours[name] for theirs, ours in turns], MIN_OVER_LLAMA
        )


def _start_timer(checkout: Path, backbone: str) -> closing[Process]:
    paths = os.pathsep.join(str(checkout / source) for source in SOURCES)
    timer = Process(sys.executable, "-P", "-c", TIMER, backbone, PYTHONPATH=paths)
    assert Path(timer.greeting).is_relative_to(checkout), timer.greeting
    return closing(timer)


def against_checkout(other: Path, backbone: str, repeats: int) -> Iterator[bool]:
    """Every workload in fp32. Both get the same requests, and take turns at going first."""
    print(f"\nSpeed in fp32, over that of {other}")
    rng = random.Random(0)
    here = Path(__file__).resolve().parents[1]
    with _start_timer(here, backbone) as ours, _start_timer(other.resolve(), backbone) as theirs:
        for name, workload in WORKLOADS.items():
            warm_up = (workload.requests if name.startswith("warm") else cold(100, 3))(rng)
            for timer in (ours, theirs):
                timer.ask(warm_up)
            ratios: list[float] = []
            started = time.perf_counter()
            while len(ratios) < repeats or time.perf_counter() < started + MIN_ROW_SECONDS:
                requests = workload.requests(rng)
                order = (theirs, ours) if len(ratios) % 2 else (ours, theirs)
                taken = {timer: timer.ask(requests) for timer in order}
                ratios.append(taken[theirs] / taken[ours])
            yield verdict(workload.title, ratios, min_value=1)


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as busy:
        assert busy.stdout
        busy.stdout.readline()
        try:
            yield
        finally:
            busy.kill()


def beside_a_busy_process(checkpoint: Path, repeats: int) -> Iterator[bool]:
    print("\nTime beside one busy process, over time alone")
    rng = random.Random(0)
    kinds = {WORKLOADS[name].title: WORKLOADS[name].requests for name in ("short", "medium", "warm-state")}
    kinds["One short request at a time"] = cold(12, 1)
    for precision in suited_precisions():
        decider = Decider.load(checkpoint, precision=precision)
        for title, requests in kinds.items():

            def taken(decider: Decider = decider, requests: Requests = requests) -> float:
                """The mean over a second or more, so that the scheduler's every turn counts."""
                times: list[float] = []
                while sum(times) < 1:
                    times.append(seconds(lambda: decider.decide_many(requests(rng))))
                return sum(times) / len(times)

            taken()
            ratios = []
            for _ in range(repeats):
                alone = taken()
                with _busy_process():
                    ratios.append(taken() / alone)
            yield verdict(f"{title}, {precision}", ratios, max_value=MAX_SLOWDOWN)
