"""The causal engine against llama.cpp, and beside a busy process."""

import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from branchwise import Decider
from branchwise.model.compute import suited_precisions
from llama_cpp import LlamaCpp
from timing import seconds, verdict
from workloads import WORKLOADS, Requests, cold

STATE_TOKENS = 512
MAX_SLOWDOWN = 2.3


def against_llama_cpp(checkpoint: Path, backbone: str, programs: Path, repeats: int) -> Iterator[bool]:
    """Our time also covers tokenising, a question and its answer. Both sides take the best of three."""
    peer = LlamaCpp(programs, backbone, STATE_TOKENS, checkpoint.parent)
    deciders = {each: Decider.load(checkpoint, precision=each) for each in suited_precisions()}
    rng, requests = random.Random(0), cold(STATE_TOKENS, 1)

    def best(decider: Decider) -> float:
        return min(seconds(lambda: decider.decide_many(requests(rng))) for _ in range(3))

    turns = [(peer.seconds(), {name: best(each) for name, each in deciders.items()}) for _ in range(repeats)]
    print(f"\nA cold {STATE_TOKENS}-token state, in tokens a second")
    their_rate = STATE_TOKENS / median(theirs for theirs, _ in turns)
    print(f"  llama.cpp Q8_0 {their_rate:,.0f} ({' '.join(peer.settings)})")
    taken = {name: median(ours[name] for _, ours in turns) for name in deciders}
    for name in taken:
        print(f"  Branchwise {name} {STATE_TOKENS / taken[name]:,.0f}")
    fastest = min(taken, key=taken.__getitem__)
    yield verdict(
        f"{fastest} over llama.cpp", [theirs / ours[fastest] for theirs, ours in turns], min_value=1
    )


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
