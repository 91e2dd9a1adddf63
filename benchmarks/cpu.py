"""`make bench`: the engine against its peers on CPU. It exits with status 1 if a target is missed.

The part `causal` needs Banking77, and first trains and optimises a model. `checkout` needs `--against`.
"""

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch

import engine_speed
import optimised
from contenders import Any2Jev, Branchwise, Job, Stock, flops, write_checkpoint
from limits import cached_question_scaling
from timing import ceiling_flops, seconds
from workloads import WORKLOADS, Request, cold

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_SCALING = 11
PARTS = (*WORKLOADS, "llama", "busy")
NEEDS = {"causal": "data", "checkout": "against"}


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


def in_fp32(names: list[str], repeats: int, picture: Path | None) -> Iterator[bool]:
    """Those workloads on Branchwise, stock transformers and any2jev."""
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
    for name in names:
        workload = WORKLOADS[name]
        times = defaultdict(list)
        shares = defaultdict(list)
        if name.startswith("warm"):
            ours(workload.requests(rng)).run()
        # Contenders take turns within a repeat, so that a slow spell of the machine falls on all of them.
        for _ in range(repeats):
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
                    yield ratio >= target
                    line += f"  target {target}x: {'met' if ratio >= target else 'MISSED'}"
            print(line, flush=True)

    scaling = cached_question_scaling(repeats)
    yield scaling <= MAX_SCALING
    print(f"\n1,500 questions over 150, 23,000 tokens cached: {scaling:.1f}x, target at most {MAX_SCALING}x")
    if picture:
        plot(speed_ups, picture)


def verdicts(arguments: argparse.Namespace, checkpoint: Path) -> Iterator[bool]:
    parts, repeats, data = arguments.only, arguments.repeats, arguments.data
    if workloads := [part for part in parts if part in WORKLOADS]:
        yield from in_fp32(workloads, repeats, arguments.plot)
    write_checkpoint(BACKBONE, checkpoint)
    if "llama" in parts:
        yield from engine_speed.against_llama_cpp(
            checkpoint, BACKBONE, arguments.llama, arguments.work, repeats
        )
    if "checkout" in parts:
        yield from engine_speed.against_checkout(arguments.against, BACKBONE, repeats)
    if "busy" in parts:
        yield from engine_speed.beside_a_busy_process(checkpoint, repeats)
    if "causal" in parts:
        yield from optimised.causal(
            optimised.optimised("banking77.yaml", data, arguments.causal, *optimised.CAUSAL_OPTIONS),
            data,
            repeats,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PARTS, *NEEDS])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="write the speed-ups in fp32 here as a picture")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--work", type=Path, default=optimised.WORK, help="keeps llama.cpp's model")
    parser.add_argument("--against", type=Path, help="another checkout, such as the last release's")
    parser.add_argument("--data", type=Path, help="the folder that holds banking77/")
    parser.add_argument("--causal", type=Path, help="what `models optimize --json` printed, to skip training")
    arguments = parser.parse_args()
    possible = [*PARTS, *(part for part, option in NEEDS.items() if getattr(arguments, option))]
    arguments.only = arguments.only or possible
    for part in set(arguments.only) - set(possible):
        parser.error(f"the part {part} needs --{NEEDS[part]} FOLDER")
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        met = list(verdicts(arguments, Path(scratch) / "checkpoint"))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
