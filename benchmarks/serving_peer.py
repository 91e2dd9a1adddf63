"""Banking77's endpoint after `models optimize`: against FastAPI over ONNX Runtime, and against `Decider`."""

import itertools
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from branchwise import Decider
from callers import on_the_wire
from endpoints import Server, endpoint, peer, row
from optimised import fit_peers, read_rows
from timing import seconds

CORES = len(os.sched_getaffinity(0))
CALLERS = 64
BATCH_STATES = 256
BATCH_CALLERS = 4
# One pass over the test rows is too short to time.
PASSES = 2
TUNING_ROWS = 1200
PEER_BATCH_TOKENS = (64, 128, 256)
# In which the other's threads stop spinning.
PAUSE_SECONDS = 0.2


class PeerSetting(NamedTuple):
    workers: int
    streams: int
    threads: int
    batch_tokens: int = 0


def _start_peer(python: Path, folder: Path, setting: PeerSetting) -> AbstractContextManager[Server]:
    return peer(python, "fastapi_peer.py", *setting[:3], folder)


def _ask_singly(texts: Sequence[str], path: str = "/v1/systemone") -> list[bytes]:
    return [on_the_wire({"model": "jev-latest", "state": text, "x_ask": "all"}, path) for text in texts]


def _ask_in_batches(texts: Sequence[str]) -> list[bytes]:
    batches = (texts[start : start + BATCH_STATES] for start in range(0, len(texts), BATCH_STATES))
    return [on_the_wire({"states": batch, "x_ask": "all"}, "/v1/systemone/batch") for batch in batches]


def _tune_peer(python: Path, folder: Path, texts: Sequence[str]) -> PeerSetting:
    """Returns its fastest: a process for each core, or one with a stream for each, or one with one stream."""
    rates = {}
    for processes in (PeerSetting(CORES, 1, 1), PeerSetting(1, CORES, CORES), PeerSetting(1, 1, CORES)):
        with _start_peer(python, folder, processes) as server:
            time.sleep(1)  # for its other workers
            server.rate(_ask_singly(texts[: 4 * CALLERS], f"/{PEER_BATCH_TOKENS[0]}"), CALLERS)
            for tokens in PEER_BATCH_TOKENS:
                setting = processes._replace(batch_tokens=tokens)
                rates[setting] = server.rate(_ask_singly(texts, f"/{tokens}"), CALLERS)
    print("FastAPI, on training rows:", ", ".join(f"{tuple(key)} {rate:,.0f}" for key, rate in rates.items()))
    return max(rates, key=rates.__getitem__)


def _time_ours(server: Server, messages: Sequence[bytes], callers: int, states: int) -> dict[str, float]:
    """Returns the rate, each state's share of the CPU's milliseconds and of tokens, and the words' share."""

    def count() -> dict[str, float]:
        return {
            "computed": server.read_metric("tokens_total", 'source="computed"'),
            "words": server.read_metric("answers_total", 'tier="words"'),
            "ingress": 1000 * server.cpu_seconds(":ingress"),
            "replica": 1000 * server.cpu_seconds(":model-"),
            "all": 1000 * server.cpu_seconds(),
        }

    before = count()
    rate = server.rate(messages, callers) * states / len(messages)
    return {"rate": rate} | {name: (after - before[name]) / states for name, after in count().items()}


def _describe(title: str, turns: Sequence[dict[str, float]]) -> None:
    own = {name: median(turn[name] for turn in turns) for name in turns[0]}
    print(
        f"{title}: the words answer {own['words']:.1%}. CPU ms a state: ingress {own['ingress']:.3f}, "
        f"replica {own['replica']:.3f}, the rest {own['all'] - own['ingress'] - own['replica']:.3f}"
    )


def against_the_peer(model: str, data: Path, work: Path, python: Path, repeats: int) -> Iterator[bool]:
    """The servers take turns on the test rows. Each pass ends them in more spaces, so no cache knows one."""
    folder = fit_peers("banking77", data, work, python)
    train, test = (rows.iloc[:, 0].tolist() for rows in read_rows("banking77", data))
    warm_up = train[:TUNING_ROWS]
    test = list(dict.fromkeys(text.rstrip() for text in test))
    spaces = itertools.count(1)

    def renew() -> list[str]:
        time.sleep(PAUSE_SECONDS)
        return [text + " " * count for count in itertools.islice(spaces, PASSES) for text in test]

    setting = _tune_peer(python, folder, warm_up)
    path = f"/{setting.batch_tokens}"
    decider = Decider.load(model)
    decider.decide_many(warm_up)
    states = PASSES * len(test)
    singly, batched, others = [], [], defaultdict(list)
    with endpoint(model) as ours, _start_peer(python, folder, setting) as theirs:
        ours.rate(_ask_singly(warm_up), CALLERS)
        theirs.rate(_ask_singly(warm_up, path), CALLERS)
        for _ in range(repeats):
            others["FastAPI"].append(theirs.rate(_ask_singly(renew(), path), CALLERS))
            singly.append(_time_ours(ours, _ask_singly(renew()), CALLERS, states))
            texts = renew()
            others["Decider"].append(states / seconds(lambda texts=texts: decider.decide_many(texts)))
            batched.append(_time_ours(ours, _ask_in_batches(renew()), BATCH_CALLERS, states))
    computed = [turn["computed"] for turn in singly + batched]
    assert min(computed) >= 0.95 * max(computed), "a cache has answered timed rows"

    print(f"FastAPI's best: {setting}")
    for title, turns, other, target in (
        (f"Banking77, {CALLERS} callers", singly, "FastAPI", 3),
        (f"Banking77, batches of {BATCH_STATES} from {BATCH_CALLERS} callers", batched, "Decider", 0.6),
    ):
        _describe(title, turns)
        rates = [turn["rate"] for turn in turns]
        ratios = [rate / its for rate, its in zip(rates, others[other], strict=True)]
        figure = (
            f"{median(ratios):.2f}x {other} ({min(ratios):.2f} to {max(ratios):.2f}): "
            f"{median(rates):,.0f} states a second against {median(others[other]):,.0f}"
        )
        yield row(title, figure, f"{target}x", median(ratios) >= target)
