"""How fast a trained encoder answers: against its peer, and with more questions on each state.

Run alone, it measures what Python adds to a Banking77 encoder's tokenising and engine.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import pandas

from branchwise import Decider, Request
from branchwise.artifacts.checkpoint import RECIPE
from branchwise.loading.resolve import fetch_model
from optimised import banking_texts
from timing import seconds, verdict

REPEATS = 3
MANY = 50
TURNS = 9
MAX_MICROSECONDS = {"a DataFrame": 10, "a list of texts": 60}
MAX_SCALING = 1.3

Clock = Callable[[], float]


def rows_a_second(
    checkpoint: str, texts: Sequence[str], peer_command: list[str]
) -> list[tuple[float, float]]:
    """Returns our rate and the peer's for each repeat. They take turns, and our cache starts cold."""
    rates = []
    pipes: dict[str, Any] = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
    }
    with subprocess.Popen(peer_command, text=True, **pipes) as peer:
        assert peer.stdin and peer.stdout
        peer.stdout.readline()
        for _ in range(REPEATS):
            decider = Decider.load(checkpoint, precision="fp32")
            decider.decide({"state": "Warming up.", "x_ask": "all"})
            own = seconds(
                lambda decider=decider: decider.decide_many({"state": text, "x_ask": "all"} for text in texts)
            )
            print(file=peer.stdin, flush=True)
            other = json.loads(peer.stdout.readline())["seconds"]
            rates.append((len(texts) / own, len(texts) / other))
    return rates


def _questions(count: int) -> dict[str, dict[str, Any]]:
    """A Choice of 4 options, a Noul and a Score of 3 levels, in turn."""
    kinds: list[dict[str, Any]] = [
        {"type": "choice", "criteria": dict.fromkeys(["cards", "transfers", "fees", "account"])},
        {"type": "noul"},
        {"type": "score", "criteria": ["low", "medium", "high"]},
    ]
    return {
        f"q{number}": kinds[number % 3] | {"instructions": f"Does rule {number} apply?"}
        for number in range(count)
    }


def question_scaling(checkpoint: str, texts: Sequence[str]) -> dict[str, float]:
    """Returns the time of many questions over that of one: for the model alone, and with the responses."""
    engine = fetch_model(checkpoint).engine()

    def model_alone(requests: list[Request]) -> float:
        engine.clear_cache()
        return seconds(lambda: engine.logits([engine.renderer.render(request) for request in requests]))

    def whole(requests: list[Request]) -> float:
        decider = Decider.load(checkpoint)
        return seconds(lambda: decider.decide_many(requests))

    def ratio(timed: Callable[[list[Request]], float], states: Sequence[str]) -> float:
        one, many = (
            [Request(state=state, questions=_questions(count)) for state in states] for count in (1, MANY)
        )
        return median(timed(many) / timed(one) for _ in range(REPEATS))

    messages = texts[:1000]
    pages = [" ".join(texts[start : start + 16]) for start in range(0, 1600, 16)]
    return {
        "messages, to logits": ratio(model_alone, messages),
        "messages, to responses": ratio(whole, messages),
        "200-token states, to responses": ratio(whole, pages),
    }


def _time_cold(decider: Decider, rows: Any, clock: Clock) -> float:
    decider._engine.clear_cache()
    decider.decide_many(rows[:1])  # the questions are cached in use
    started = clock()
    decider.decide_many(rows)
    return clock() - started


def overhead(model: str, texts: Sequence[str], clock: Clock) -> Iterator[bool]:
    """Times all but the engine and the tokenizer, which repeats from memory what it gave the first time."""
    decider = Decider.load(model)
    engine = decider._engine
    engine.renderer.tokenizer.encode = cache(engine.renderer.tokenizer.encode)
    compute = engine.logits
    in_engine = 0.0
    print("Outside tokenising and the engine")

    def timed_logits(rendered: Any) -> Any:
        nonlocal in_engine
        started = clock()
        scores = compute(rendered)
        in_engine += clock() - started
        return scores

    engine.logits = timed_logits
    inputs = pandas.DataFrame({"text": texts}), texts
    for (title, limit), rows in zip(MAX_MICROSECONDS.items(), inputs, strict=True):
        taken = [_time_cold(decider, rows, lambda: clock() - in_engine) for _ in range(1 + TURNS)][1:]
        low, middle, high = (1e6 * pick(taken) / len(texts) for pick in (min, median, max))
        figure = f"{middle:.1f} microseconds a row ({low:.1f} to {high:.1f})"
        print(f"  With {title}: {figure}, target at most {limit}: {'met' if middle <= limit else 'MISSED'}")
        yield middle <= limit


def frame_scaling(model: str, texts: Sequence[str], clock: Clock) -> bool:
    """Times copies of the model whose recipes ask one question and many."""
    frame = pandas.DataFrame({"text": texts})
    with tempfile.TemporaryDirectory() as scratch:
        deciders = []
        for count in (1, MANY):
            folder = Path(shutil.copytree(fetch_model(model).checkpoint.folder, f"{scratch}/{count}"))
            recipe = json.loads((folder / RECIPE).read_text())
            recipe["sources"][0]["questions"] = _questions(count)
            (folder / RECIPE).write_text(json.dumps(recipe))
            deciders.append(Decider.load(folder))
        turns = [[_time_cold(decider, frame, clock) for decider in deciders] for _ in range(1 + TURNS)][1:]
    each = 1e6 * median(one for one, _ in turns) / len(texts)
    print(f"  The whole, with a DataFrame and one question: {each:.0f} microseconds a row")
    return verdict(f"{MANY} questions over one", [many / one for one, many in turns], max_value=MAX_SCALING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a version of banking77-fast.yaml, after `models optimize`")
    parser.add_argument("data", type=Path, help="the folder that holds banking77/")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    measured = arguments.model, banking_texts(arguments.data)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    sys.exit(not all([*overhead(*measured, clock), frame_scaling(*measured, clock)]))


if __name__ == "__main__":
    main()
