"""`make bench`: every workload on Branchwise, stock transformers and any2jev, in one run.

It exits with status 1 if a target is missed.
"""

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from contenders import Any2Jev, Branchwise, Job, Stock, flops
from limits import cached_question_scaling
from timing import ceiling_flops, seconds
from workloads import WORKLOADS, Request, cold

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_SCALING = 11


def plot(speed_ups: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for offset, (rival, label) in (
        (-0.2, ("any2jev", "any2jev 0.1.0")),
        (0.2, ("per question", "transformers, one call per question")),
    ):
        values = [row[rival] for row in speed_ups.values()]
        bars = axes.barh([n + offset for n in range(len(values))], values, 0.38, label=label)
        axes.bar_label(bars, fmt="%.1fx", padding=3)
    widest = max(max(row.values()) for row in speed_ups.values())
    axes.set(xscale="log", xlim=(1, 2 * widest), xlabel="Branchwise's speed-up (log scale)")
    axes.set_yticks(range(len(speed_ups)), [WORKLOADS[name].title for name in speed_ups])
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="write the speed-ups here as a picture")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        ours = Branchwise(BACKBONE, Path(scratch))
        stock = Stock(BACKBONE)
    peer = Any2Jev(BACKBONE)
    contenders: dict[str, Callable[[list[Request]], Job]] = {
        "Branchwise": ours,
        "any2jev": peer.batched,
        "any2jev singly": peer.singly,
        "per question": stock.per_question,
        "one pass": lambda requests: stock.one_pass([t for s in ours.segments(requests) for t in s.tokens]),
    }
    rng = random.Random(0)
    config = stock.model.config
    for contender in contenders.values():
        contender(cold(100, 3)(rng)).run()
    ceiling = ceiling_flops(config)
    print(f"{BACKBONE}, fp32, {torch.get_num_threads()} threads. Ceiling: {ceiling / 1e9:.0f} GFLOPS.")

    speed_ups: dict[str, dict[str, float]] = defaultdict(dict)
    missed = False
    for name in arguments.only:
        workload = WORKLOADS[name]
        times = defaultdict(list)
        shares = defaultdict(list)
        if name.startswith("warm"):
            ours(workload.requests(rng)).run()
        # Contenders take turns within a repeat, so that a slow spell of the machine falls on all of them.
        for _ in range(arguments.repeats):
            requests = workload.requests(rng)
            singly = ["any2jev singly"] if len(requests) > 1 else []
            for who in dict.fromkeys(["Branchwise", "any2jev", *singly, "per question", *workload.targets]):
                job = contenders[who](requests)
                took = seconds(job.run)
                times[who].append(took * job.scale)
                shares[who].append(flops(config, job.positions) / took / ceiling)
        print(f"\n{workload.title}")
        for who, taken in times.items():
            line = f"  {who:<15}{median(taken):9.3f} s  {median(shares[who]):4.0%} of ceiling"
            if who != "Branchwise":
                ratios = [theirs / own for theirs, own in zip(taken, times["Branchwise"], strict=True)]
                ratio = speed_ups[name][who] = median(ratios)
                line += f"  {ratio:6.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
                if target := workload.targets.get(who):
                    missed |= ratio < target
                    line += f"  target {target}x: {'met' if ratio >= target else 'MISSED'}"
            print(line, flush=True)

    scaling = cached_question_scaling(arguments.repeats)
    missed |= scaling > MOST_SCALING
    print(f"\n1,500 questions over 150, 23,000 tokens cached: {scaling:.1f}x, target at most {MOST_SCALING}x")
    if arguments.plot:
        plot(speed_ups, arguments.plot)
    sys.exit(missed)


if __name__ == "__main__":
    main()
