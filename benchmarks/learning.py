"""`serve --learn` beside Jevstiller, with the same traffic, teacher and encoder: `make bench-learn`."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from branchwise.contract.answers import find_top
from branchwise_serve.ports import claimable_port
from callers import on_the_wire
from endpoints import Server, endpoint, peer, row
from learning_data import Workload, banking, three_questions
from learning_promise import check_promise
from stored_teacher import change_mind

STEP = 100
RATE = 100
PROBE_RATE = 20
WINDOW = 3
CALLERS = 32
KEY = {"Authorization": "Bearer bench"}
PARTS = ("banking", "drift", "three", "promise")


def fetch(server: Server | HTTPConnection, path: str, body: Any = None, **headers: str) -> Any:
    connection = HTTPConnection("127.0.0.1", server.port) if isinstance(server, Server) else server
    headers |= KEY | {"Content-Type": "application/json"}
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
    reply = connection.getresponse()
    read = reply.read()
    assert reply.status == 200, (reply.status, read)
    return json.loads(read)


@contextmanager
def ours(teacher: Server) -> Iterator[Server]:
    with (
        tempfile.TemporaryDirectory() as home,
        endpoint(teacher.url, "--learn", BRANCHWISE_HOME=home) as server,
    ):
        yield server


@contextmanager
def jevstiller(program: Path, teacher: Server) -> Iterator[Server]:
    """It trains inside a request, so that the traffic waits for its training as it does for ours."""
    port = claimable_port(0)
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "jevstiller.toml")
        settings.write_text(
            f'[server]\nhost = "127.0.0.1"\nport = {port}\n'
            f'data_dir = "{folder}/data"\nlog_level = "warning"\n'
            f'[proxy]\nupstream = "{teacher.url}"\n[engine]\ntraining = "inline"\n'
            '[encoder]\nspec = "onnx:Xenova/all-MiniLM-L6-v2"\n'
        )
        quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
        with subprocess.Popen([program, "serve", "--config", settings], env=quiet) as process:
            server = Server(port, psutil.Process(process.pid))
            try:
                while True:
                    assert process.poll() is None, "Jevstiller did not start"
                    with suppress(ConnectionError, AssertionError):
                        fetch(server, "/readyz")
                        break
                    time.sleep(0.5)
                yield server
            finally:
                process.terminate()


@dataclass
class Replay:
    """One caller's traffic. While our student trains it waits, and times requests that are not logged."""

    server: Server
    teacher: Server
    work: Workload
    is_ours: bool
    has_changed: bool = False
    calls: list[int] = field(default_factory=list)
    questions: list[int] = field(default_factory=list)
    """What the teacher was asked in each step."""
    differed: int = 0
    seconds: list[float] = field(default_factory=list)
    slowdowns: list[float] = field(default_factory=list)
    """For each pass, the median latency during it over that of the requests just before it."""

    def _ask(self, connection: HTTPConnection, state: str, rate: float, **headers: str) -> tuple[Any, float]:
        started = time.perf_counter()
        reply = fetch(connection, "/v1/systemone", self.request(state), **headers)
        seconds = time.perf_counter() - started
        time.sleep(max(0, 1 / rate - seconds) * self.is_ours)
        return reply["answers"], seconds

    def request(self, state: str) -> dict[str, Any]:
        return {"model": "jev-latest", "state": state, "questions": self.work.questions}

    def learning(self) -> dict[str, Any]:
        return fetch(self.server, "/status")["models"][0]["learning"]

    def step(self, states: Sequence[str]) -> None:
        connection = HTTPConnection("127.0.0.1", self.server.port)
        before = fetch(self.teacher, "/counts")
        for state in states:
            answers, seconds = self._ask(connection, state, RATE)
            self.seconds.append(seconds)
            for name, theirs in self.work.answers[state].items():
                now = change_mind(theirs) if self.has_changed else theirs
                self.differed += find_top(answers[name])[0] != find_top(now)[0]
        after = fetch(self.teacher, "/counts")
        self.calls.append(after["calls"] - before["calls"])
        self.questions.append(after["questions"] - before["questions"])
        during: list[float] = []
        while self.is_ours and self.learning()["state"] in ("training", "switching"):
            for state in random.Random(len(during)).sample(self.work.states, PROBE_RATE):
                during.append(self._ask(connection, state, PROBE_RATE, **{"x-branchwise-log": "false"})[1])
        if during:
            self.slowdowns.append(median(during) / median(self.seconds[-WINDOW * STEP :]))

    def play(self) -> "Replay":
        for start in range(0, len(self.work.states), STEP):
            self.step(self.work.states[start : start + STEP])
        return self

    @property
    def shares(self) -> np.ndarray:
        """The share of the questions that was answered locally, in the last few steps before each."""
        sent = np.convolve(
            [len(self.work.questions) * STEP] * (WINDOW - 1) + self.questions, [1] * WINDOW, "valid"
        )
        return 1 - sent / (WINDOW * STEP * len(self.work.questions))

    def count_until_half(self) -> float:
        return next((STEP * (n + 1) for n, share in enumerate(self.shares) if share >= 0.5), np.inf)

    def describe(self) -> str:
        answers = len(self.seconds) * len(self.work.questions)
        return f"{self.shares[-10:].mean():.0%} local at the end, {self.differed / answers:.2%} differed"

    def measure_rate(self) -> float:
        """On states that it has not seen. Both sides log them."""
        while self.is_ours and self.learning()["state"] != "watching":
            time.sleep(1)
        head = b"Host: bench\r\n"
        messages = [
            on_the_wire(self.request(state)).replace(
                head, b"Host: 127.0.0.1\r\nAuthorization: Bearer bench\r\n"
            )
            for state in self.work.later_states
        ]
        return self.server.rate(messages, CALLERS)


def check_drift(replay: Replay) -> bool:
    fetch(replay.teacher, "/change", {"now": True})
    replay.has_changed, replay.differed = True, 0
    noticed = learned = np.inf
    for start in range(0, len(replay.work.states), STEP):
        replay.step(replay.work.states[start : start + STEP])
        (question,) = replay.learning()["questions"]
        noticed = min(noticed, start + STEP if question["breaches"] else np.inf)
        if noticed < np.inf and question["stage"] == "student":
            learned = start + STEP
            break
    figure = (
        f"noticed after {noticed:,}, learned again after {learned:,}; {replay.differed:,} answers differed"
    )
    return row("The teacher changes its mind", figure, "within 2,000", noticed <= 2000 and learned < np.inf)


def plot(replays: dict[str, Replay], steps: int, file: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.5, 3), layout="tight")
    for name, replay in replays.items():
        axes.plot(STEP * np.arange(1, steps + 1), replay.shares[:steps], label=name)
    axes.set(xlabel="Requests", ylabel="Answered by the student", ylim=(0, 1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def compare_banking(work: Workload, options: argparse.Namespace) -> list[bool]:
    with peer(sys.executable, "stored_teacher.py", work.file) as teacher:
        with jevstiller(options.jevstiller, teacher) as server:
            theirs = Replay(server, teacher, work, False).play()
            their_rate = theirs.measure_rate()
        with ours(teacher) as server:
            own = Replay(server, teacher, work, True).play()
            print(*server.said, sep="")
            print(f"Branchwise: {own.describe()}. Jevstiller: {theirs.describe()}.")
            half, their_half = own.count_until_half(), theirs.count_until_half()
            calls, their_calls = sum(own.calls), sum(theirs.calls)
            rate = own.measure_rate()
            worst = max(own.slowdowns)
            met = [
                row(
                    "Requests until half are local",
                    f"{half:,} against {their_half:,}",
                    "half",
                    half <= their_half / 2,
                ),
                row(
                    "Teacher calls",
                    f"{calls:,} against {their_calls:,}",
                    "a third fewer",
                    calls <= their_calls * 2 / 3,
                ),
                row(
                    "Requests a second", f"{rate:.0f}, {rate / their_rate:.2f}x", "5x", rate >= 5 * their_rate
                ),
                row(
                    "Latency in training",
                    f"{min(own.slowdowns):.2f}x to {worst:.2f}x, and none failed",
                    "2x",
                    worst <= 2,
                ),
            ]
            if options.plot:
                plot({"Branchwise": own, "Jevstiller": theirs}, len(own.calls), options.plot)
            return [*met, *([check_drift(own)] if "drift" in options.only else [])]


def compare_three(work: Workload, program: Path) -> bool:
    with peer(sys.executable, "stored_teacher.py", work.file) as teacher:
        with jevstiller(program, teacher) as server:
            theirs = Replay(server, teacher, work, False).play()
        with ours(teacher) as server:
            own = Replay(server, teacher, work, True).play()
    print(*server.said, sep="")
    print(f"Branchwise: {own.describe()}. Jevstiller: {theirs.describe()}.")
    sent, their_sent = sum(own.questions), sum(theirs.questions)
    what = f"Questions sent to the teacher in {len(work.states):,} requests"
    return row(what, f"{sent:,} against {their_sent:,}", "half", sent <= their_sent / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--jevstiller", type=Path, required=True, help="Its program.")
    parser.add_argument("--cache", type=Path, required=True, help="Where the teachers' answers are stored.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--three", type=int, default=4000, help="The requests that have three questions.")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    met = []
    if {"banking", "drift"} & set(options.only):
        met += compare_banking(banking(options.data, options.cache), options)
    if "three" in options.only:
        met.append(
            compare_three(three_questions(options.data, options.cache, options.three), options.jevstiller)
        )
    if "promise" in options.only:
        met.append(check_promise(banking(options.data, options.cache)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
