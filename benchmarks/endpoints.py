"""Servers to measure, and the requests that they are sent."""

import itertools
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import uvloop

from branchwise_serve.ports import claimable_port
from callers import in_turn, on_the_wire
from workloads import questions, words

# A tiny backbone's pass is mostly Python, so a second thread only takes the callers' core.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
RNG = random.Random(0)
QUESTIONS = questions(RNG, 3)


def requests(count: int) -> list[dict[str, Any]]:
    return [{"model": "jev-latest", "state": words(RNG, 40), "questions": QUESTIONS} for _ in range(count)]


def endless_messages() -> Iterator[bytes]:
    """No two start alike, so none finds its state in the cache."""
    messages = [on_the_wire(request | {"state": f"@@@@@@ {request['state']}"}) for request in requests(500)]
    for number, message in enumerate(itertools.cycle(messages)):
        yield message.replace(b"@@@@@@", (b"%06d" % number)[::-1], 1)


def row(what: str, figure: str, target: str, is_met: bool) -> bool:
    print(f"| {what} | {figure} | {target}: {'met' if is_met else 'MISSED'} |", flush=True)
    return is_met


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process
    said: list[str] = field(default_factory=list)
    """The lines of its standard error so far."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def processes(self, title: str = "") -> list[psutil.Process]:
        found = []
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def cpu_seconds(self, title: str = "") -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes(title))

    def cpu_outside_the_replicas(self) -> float:
        return self.cpu_seconds() - self.cpu_seconds(":model-")

    def mebibytes(self) -> float:
        usages = [process.memory_info() for process in self.processes()]
        return sum(usage.rss - usage.shared for usage in usages) / 2**20

    def read_metric(self, name: str, label: str) -> float:
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        own = (line for line in lines if line.startswith(f"branchwise_{name}{{") and label in line)
        return sum(float(line.rpartition(" ")[2]) for line in own)

    def rate(self, messages: Sequence[bytes], callers: int) -> float:
        started = time.perf_counter()
        uvloop.run(in_turn(self.port, messages, callers))
        return len(messages) / (time.perf_counter() - started)


@contextmanager
def endpoint(model: str, *options: str, **variables: str) -> Iterator[Server]:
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
        ]
        with subprocess.Popen(
            [*command, *options], stderr=subprocess.PIPE, text=True, env=os.environ | variables
        ) as process:
            try:
                server = Server(port, psutil.Process(process.pid))
                threading.Thread(target=server.said.extend, args=[process.stderr], daemon=True).start()
                while not any("Serving at" in line for line in server.said):
                    assert process.poll() is None, "".join(server.said)
                    time.sleep(0.01)
                yield server
            finally:
                process.terminate()


@contextmanager
def peer(python: object, script: str, *arguments: object) -> Iterator[Server]:
    """Runs a server of this folder, whose first argument is its port."""
    port = claimable_port(0)
    command = [python, Path(__file__).with_name(script), port, *arguments]
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            while True:
                assert process.poll() is None, f"{script} did not start"
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield Server(port, psutil.Process(process.pid))
        finally:
            process.terminate()
