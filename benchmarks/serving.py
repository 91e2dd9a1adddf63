"""`make bench-serve`: the endpoint's speed, and how it behaves under too much.

The endpoint and its callers share the machine's cores. It exits with status 1 if a target is missed.
"""

import argparse
import gc
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

import serving_load
import serving_peer
import serving_speed
from branchwise_pipelines.recipe.schema import SMALL_BACKBONE
from endpoints import ONE_THREAD, QUESTIONS
from optimised import WORK, optimise_default
from serving_speed import FEW, MANY
from tiny import save_backbone
from workloads import VOCABULARY

PARTS = ("transport", "causal", "tiny-overload", "overload", "scale-up", "huge", "log")


def verdicts(arguments: argparse.Namespace, tiny: str) -> Iterator[bool]:
    parts, model, repeats = arguments.only, arguments.model, arguments.repeats
    if "transport" in parts:
        yield from serving_speed.transport(tiny, repeats)
    if "encoder" in parts:
        encoder = arguments.encoder or optimise_default("banking77", arguments.data, arguments.work)
        yield from serving_peer.against_the_peer(
            encoder, arguments.data, arguments.work, arguments.peers, repeats
        )
    if "causal" in parts:
        yield from serving_speed.causal(model, repeats)
    if "tiny-overload" in parts:
        yield from serving_load.overloaded("A tiny backbone", tiny, 4000, MANY, **ONE_THREAD)
    if "overload" in parts:
        yield from serving_load.overloaded(model, model, 96, FEW)
    if "scale-up" in parts:
        serving_load.scale_up(model, FEW)
    if "huge" in parts:
        yield from serving_load.hostile(model)
    if "log" in parts:
        yield from serving_speed.with_the_log(model, repeats)
    if "logged-rate" in parts:
        yield from serving_speed.logged_rate(tiny, arguments.against, repeats)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "encoder", "logged-rate"])
    parser.add_argument("--model", default=f"base:{SMALL_BACKBONE}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, help="the folder that holds banking77/")
    parser.add_argument("--peers", type=Path, help="a Python that has ONNX Runtime and FastAPI")
    parser.add_argument("--work", type=Path, default=WORK, help="keeps the peer's model and ours")
    parser.add_argument("--encoder", help="an optimised Banking77 model, to skip training")
    parser.add_argument("--against", type=Path, help="another checkout, for the part logged-rate")
    arguments = parser.parse_args()
    arguments.only = arguments.only or [*PARTS, *(["encoder"] if arguments.data else [])]
    if "encoder" in arguments.only and not arguments.data:
        parser.error("the part encoder needs DATA=FOLDER")
    if "logged-rate" in arguments.only and not arguments.against:
        parser.error("the part logged-rate needs --against FOLDER")
    psutil.cpu_times_percent()
    with tempfile.TemporaryDirectory() as folder:
        words = [*VOCABULARY, *re.findall(r"\w+", json.dumps(QUESTIONS))]  # each one token, as in a real one
        tiny = f"base:{save_backbone(Path(folder), words=words)}"
        gc.freeze()  # a collection of torch's objects would stall the load generator
        met = list(verdicts(arguments, tiny))
    print(f"The host withheld {psutil.cpu_times_percent().steal:.1f}% of the cores' time.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
