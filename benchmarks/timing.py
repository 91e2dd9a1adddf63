"""Timing jobs, and the machine's ceiling to hold them against."""

import json
import math
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F

from branchwise.model.compute import Compute
from branchwise.model.projection import Projection

CORES = torch.get_num_threads()


def seconds(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def ceiling_flops(config: Any) -> float:
    """The best matrix multiply seen: torch's default or oneDNN's, square or in the backbone's own shape."""
    side = 8192 if torch.cuda.is_available() else 2048
    best = 0.0
    options: dict[str, Any] = {
        "device": Compute.for_inference().device,
        "dtype": Compute.for_inference().dtype,
    }
    for rows, inner, columns in ((side, side, side), (side, config.hidden_size, config.intermediate_size)):
        inputs = torch.randn(rows, inner, **options)
        weight = torch.randn(columns, inner, **options)
        for multiply in (partial(F.linear, inputs, weight), partial(Projection(weight, None), inputs)):
            best = max(best, 2 * rows * inner * columns / min(seconds(multiply) for _ in range(10)))
    return best


class Process:
    """A program that answers each JSON line with another. `greeting` is what it printed first."""

    def __init__(self, *command: object, **variables: str) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(
            list(map(str, command)), text=True, env=os.environ | variables, **pipes
        )
        self.greeting = self._read()

    def _read(self) -> Any:
        assert self._process.stdout
        return json.loads(self._process.stdout.readline())

    def ask(self, question: Any) -> Any:
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return self._read()

    def close(self) -> None:
        self._process.communicate()


def verdict(title: str, ratios: Sequence[float], min_value: float = 0, max_value: float = math.inf) -> bool:
    """Prints the median ratio and its range, and returns whether it meets the target."""
    is_met = min_value <= median(ratios) <= max_value
    target = f"at least {min_value:g}x" if min_value else f"at most {max_value:g}x"
    spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"  {title}: {spread}, target {target}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met
