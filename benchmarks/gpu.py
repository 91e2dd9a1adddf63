"""`make bench-gpu`: the engine against stock transformers, offline, on random weights of real shapes.

It exits with status 1 if the 4B shape misses its latency target on an H100.
"""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from contenders import Branchwise, Stock, flops
from shapes import SHAPES, save_shape
from timing import ceiling_flops, seconds
from workloads import WORKLOADS, Workload, cold

LATENCY = Workload("6 questions on a 40-token state", cold(40, 6), {})
H100_TARGET_MS = 12


def measure(shape: str, repeats: int) -> float:
    """Prints each workload's figures, and returns the latency workload's milliseconds."""
    with tempfile.TemporaryDirectory() as folder:
        backbone = save_shape(shape, Path(folder, "backbone"))
        ours = Branchwise(backbone, Path(folder, "checkpoint"))
        stock = Stock(backbone)
    rng = random.Random(0)
    config = stock.model.config
    ceiling = ceiling_flops(config)
    medians = []
    print(f"\n{shape}, {stock.model.dtype}. Ceiling: {ceiling / 1e12:.1f} TFLOPS.")
    for workload in (LATENCY, *WORKLOADS.values()):
        rows = []
        for _ in range(2 + repeats):  # the first two compile, capture and fill the cache
            requests = workload.requests(rng)
            own = ours(requests)
            other = stock.per_question(requests)
            took = seconds(own.run)
            rows.append(
                (
                    took * 1000,
                    flops(config, own.positions) / took / ceiling,
                    seconds(other.run) * other.scale / took,
                )
            )
        milliseconds, share, ratio = map(statistics.median, zip(*rows[2:], strict=True))
        medians.append(milliseconds)
        print(f"  {workload.title:<48}{milliseconds:9.1f} ms  {share:4.0%} of ceiling  {ratio:6.1f}x stock")
    return float(medians[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6B", "4B"])
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and arguments.shapes != ["tiny"]:
        sys.exit("There is no CUDA device. To rehearse on CPU: make bench-gpu BENCH='--shapes tiny'")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(device)
    latencies = {shape: measure(shape, arguments.repeats) for shape in arguments.shapes}
    if "H100" in device and latencies.get("4B", 0) > H100_TARGET_MS:
        sys.exit(
            f"Missed: {LATENCY.title} took {latencies['4B']:.1f} ms, and the target is {H100_TARGET_MS}."
        )


if __name__ == "__main__":
    main()
