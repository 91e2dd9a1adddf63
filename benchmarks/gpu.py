"""`make bench-gpu`: serving and training beside stock transformers, offline, on random weights.

It exits with status 1 if Qwen3.5-4B's shape misses a target on an H100.
"""

import argparse
import asyncio
import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from branchwise import Decider, Request, Response
from branchwise.artifacts.backbones import describe_backbone, load_network
from branchwise.contract.records import Record
from branchwise.errors import BranchwiseError
from branchwise.model.compute import Compute, start_cuda
from branchwise.model.network import Network
from branchwise.model.rendering import fill_packs
from branchwise.model.spec import DEFAULT_PACK_TOKENS
from branchwise_serve.replica.loaded_version import LoadedVersion
from branchwise_serve.replica.scheduler import Scheduler
from contenders import write_checkpoint
from shapes import ENCODER_SHAPES, SHAPES, save_shape
from stock import LORA_ALPHA, LORA_RANK, ClippedAdamW, PaddedStock, StockTrainer, add_gradient, list_golds
from timing import seconds
from workloads import Requests, cold, known_menu, known_state, labelled, varied

CALLERS = 64
# These compile, capture and fill the cache.
UNTIMED_REPEATS = 2
# A row stops repeating after this long, so that the whole fits in 8 minutes on a slower card too.
MAX_ROW_SECONDS = 15
STOCK_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class Row:
    title: str
    requests: Requests
    h100_target_ms: float | None = None
    """For Qwen3.5-4B's shape. Each is half of kev-4B's published time."""
    has_callers: bool = False
    """Whether each request comes from a caller of its own, through a replica's scheduler."""


CAUSAL_ROWS = (
    Row("6 questions on 40 tokens", cold(40, 6), 9),
    Row("5 questions on 2,200 tokens", cold(2200, 5), 45),
    Row("3 new questions on 2,000 cached tokens", known_state),
    Row("16 short states on a cached menu of 77", known_menu),
    Row(f"{CALLERS} callers, 3 questions on 40 tokens", cold(40, 3, CALLERS), has_callers=True),
)
ENCODER_ROWS = (
    Row("1 state of 5 to 250 tokens", varied(5, 250, 1)),
    Row("256 states of 5 to 250 tokens", varied(5, 250, 256)),
    Row(f"{CALLERS} callers, 5 to 250 tokens", varied(5, 250, CALLERS), has_callers=True),
)
TRAINING_TITLE = "A training step, 64 records of 10 to 100 tokens"
TRAINING_RECORDS = partial(labelled, state_tokens=(10, 100), num_questions=1, count=64)


class Callers:
    """Sends requests all at once to a replica's scheduler, which packs them. There is no HTTP."""

    def __init__(self, decider: Decider, loop: asyncio.Runner) -> None:
        self._loaded = LoadedVersion(decider._model, decider._engine)
        self._loop = loop
        self._scheduler = Scheduler(DEFAULT_PACK_TOKENS, queue_tokens=10**6, queue_seconds=600)

    async def _call(self, request: Request) -> Any:
        prepared = self._loaded.prepare(request, [request.state])
        computed = await self._scheduler.submit(self._loaded.engine, prepared.rendered)
        return Response.model_validate(self._loaded.respond([(prepared, computed.scores)])[0].responses[0])

    async def _call_all(self, requests: Sequence[Request]) -> list[Any]:
        return await asyncio.gather(*map(self._call, requests))

    def decide_many(self, requests: Sequence[Request]) -> list[Any]:
        return self._loop.run(self._call_all(requests))


class Trainer:
    """The passes of a LoRA stage, with torch's optimizer in place of DeepSpeed, which a host may lack."""

    def __init__(self, backbone: str, compute: Compute) -> None:
        self.model = load_network(*describe_backbone(backbone), compute)
        self.model.add_lora(LORA_RANK, LORA_ALPHA)
        self.optimizer = ClippedAdamW(self.model.to(compute.device).train(), compute)

    def take(self, records: Sequence[Record]) -> None:
        pairs = [(record, self.model.renderer.render_record(record)) for record in records]
        pairs.sort(key=lambda pair: pair[1].affinity_key)
        questions = sum(len(record.questions) for record in records)
        for pack in fill_packs(pairs, lambda pair: pair[1], DEFAULT_PACK_TOKENS):
            packed, rendered = zip(*pack, strict=True)
            add_gradient(self.model(rendered), list_golds(packed), questions)
        self.optimizer.step()


@contextmanager
def announced(work: str) -> Iterator[None]:
    print(f"  {work}...", end="", flush=True)
    started = time.monotonic()
    yield
    print(f" {time.monotonic() - started:.0f} s", flush=True)


def compare(
    title: str, draw: Callable[[random.Random], Any], contenders: Sequence[Callable[..., Any]], repeats: int
) -> float:
    """Times Branchwise and stock in turns, on new inputs each time. Returns Branchwise's median, in ms."""
    print(f"  {title:<48}", end="", flush=True)
    rng = random.Random(title)

    def take_turns() -> list[float]:
        inputs = draw(rng)
        return [1000 * seconds(partial(contender, inputs)) for contender in contenders]

    for _ in range(UNTIMED_REPEATS):
        take_turns()
    deadline = time.monotonic() + MAX_ROW_SECONDS
    times = [take_turns()]
    while len(times) < repeats and time.monotonic() < deadline:
        times.append(take_turns())
    own, other = zip(*times, strict=True)
    ratio = median(theirs / mine for mine, theirs in times)
    print(
        f"{median(own):9.1f} ms (slowest of {len(own)}: {max(own):.1f})"
        f"  stock {median(other):.1f} ms  {ratio:.1f}x",
        flush=True,
    )
    return median(own)


def measure_serving(backbone: str, checkpoint: Path, rows: Sequence[Row], repeats: int) -> list[float]:
    with announced("Loading"):
        write_checkpoint(backbone, checkpoint)
        decider = Decider.load(checkpoint)
        stock = PaddedStock(backbone, Compute.for_inference(), STOCK_BATCH_TOKENS)
    with announced("Warming up, as a replica does"):
        decider._engine.warm_up()

    def draw(row: Row, rng: random.Random) -> list[Request]:
        return [Request.model_validate(request) for request in row.requests(rng)]

    medians = []
    with asyncio.Runner() as loop:
        for row in rows:
            ours = Callers(decider, loop) if row.has_callers else decider
            medians.append(compare(row.title, partial(draw, row), (ours.decide_many, stock.vectors), repeats))
    return medians


def measure_training(backbone: str, recomputes: bool, repeats: int) -> None:
    compute = Compute.for_training()
    with announced("Loading"):
        ours = Trainer(backbone, compute)
        stock = StockTrainer(backbone, compute, DEFAULT_PACK_TOKENS)
    if recomputes:
        for model in (ours.model, stock):
            Network.recompute_activations(model)  # it reads only `backbone`
    compare(TRAINING_TITLE, TRAINING_RECORDS, (ours.take, stock.take), repeats)


def measure(shape: str, repeats: int) -> dict[Row, float]:
    """Prints a shape's figures, and returns the milliseconds of each row of serving."""
    print(f"\n{shape}", flush=True)
    is_encoder = shape in ENCODER_SHAPES
    rows = ENCODER_ROWS if is_encoder else CAUSAL_ROWS
    with tempfile.TemporaryDirectory() as folder:
        with announced("Writing random weights"):
            backbone = save_shape(shape, Path(folder, "backbone"))
        medians = measure_serving(backbone, Path(folder, "checkpoint"), rows, repeats)
        gc.collect()  # models hold cycles, and a 24 GB card has room for only two
        measure_training(backbone, not is_encoder, repeats)
        gc.collect()
    return dict(zip(rows, medians, strict=True))


def judge(medians: dict[Row, float]) -> bool:
    """Prints each target's verdict, and returns whether all are met."""
    verdicts = []
    for row, milliseconds in medians.items():
        if row.h100_target_ms:
            verdicts.append(milliseconds <= row.h100_target_ms)
            verdict = "met" if verdicts[-1] else "MISSED"
            print(f"  {row.title}: {milliseconds:.1f} ms, target {row.h100_target_ms:g} ms: {verdict}")
    return all(verdicts)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=["Qwen3.5-4B", "MiniLM-L6", "ModernBERT-base"]
    )
    parser.add_argument("--repeats", type=int, default=15, help="the most for a row")
    arguments = parser.parse_args(words)
    if not all(shape.startswith("tiny") for shape in arguments.shapes):
        try:
            start_cuda()
        except BranchwiseError as error:
            sys.exit(
                f"{error}\nTo rehearse on a CPU: make bench-gpu BENCH='--shapes tiny-hybrid tiny-encoder'"
            )
    transformers.logging.disable_progress_bar()
    compute = Compute.for_inference()
    device = compute.device_name()
    print(
        f"{device}, {compute.precision}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    is_met = True
    for shape in arguments.shapes:
        medians = measure(shape, arguments.repeats)
        if shape == "Qwen3.5-4B" and "H100" in device:
            is_met = judge(medians)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
