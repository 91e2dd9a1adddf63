"""How fast a trained encoder answers: against its peer, and with more questions on each state."""

import json
import subprocess
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from branchwise import Decider, Request
from branchwise.loading.resolve import fetch_model
from timing import seconds

REPEATS = 3
MANY = 50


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
