"""Timing jobs, and the machine's ceiling to hold them against."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from branchwise.model.compute import Compute
from branchwise.model.projection import Projection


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
