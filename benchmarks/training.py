"""`make bench-train`: records trained a second, against stock transformers with peft.

Both take whole optimizer steps on the same records in one process, in turns. Branchwise's include rendering,
dealing and DeepSpeed. It exits with status 1 if a target is missed.
"""

import argparse
import os
import random
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from statistics import median
from types import SimpleNamespace

from branchwise.contract.records import Record
from branchwise.model.compute import Compute
from branchwise.model.rendering import Renderer
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.recipe.schema import SMALL_BACKBONE, Recipe
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.data.batches import Example, make_examples
from branchwise_pipelines.train.data.schedule import Step, every_row_in_turn, steps
from branchwise_pipelines.train.process_group import join_group
from branchwise_pipelines.train.run_folder import Progress
from branchwise_pipelines.train.worker import weights
from branchwise_pipelines.train.worker.loop import start_learner
from stock import StockTrainer
from timing import seconds
from workloads import labelled


@dataclass(frozen=True)
class Workload:
    name: str
    state_tokens: tuple[int, int]
    questions: int
    batch_size: int
    target: float


WORKLOADS = (
    Workload("8 questions, 256-token states", (256, 256), 8, 1, 3.0),
    Workload("1 question, 256-token states", (256, 256), 1, 3, 1.0),
    Workload("1 question, states of 10 to 100 tokens", (10, 100), 1, 12, 1.0),
)


def build_examples(records: list[Record], step: Step, renderer: Renderer) -> list[Example]:
    copies = [records[row].model_copy(deep=True) for row in step.rows]
    return make_examples(copies, step, renderer, seed=0, rewordings={})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default=SMALL_BACKBONE)
    parser.add_argument("--repeats", type=int, default=4)
    arguments = parser.parse_args()
    recipe = Recipe.model_validate(
        {"name": "bench", "backbone": arguments.backbone, "sources": [{"files": "-"}]}
    )
    stock = StockTrainer(recipe.backbone, Compute.for_training())
    rng = random.Random(0)
    records: list[Record] = []
    pool = SimpleNamespace(examples=lambda step, renderer: build_examples(records, step, renderer), place=str)
    missed = False
    model = weights.load(None, *describe_model(recipe), recipe, "lora")
    ours = start_learner(recipe, pool, recipe.train.stages[0], model, None)

    print("| Workload | Branchwise, records/s | Stock | Ratio | Target |")
    for workload in WORKLOADS:
        size = workload.batch_size
        times = []
        for step in steps(
            Train(batch_size=size, epochs=arguments.repeats + 1), size, every_row_in_turn(size, 0)
        ):
            records = labelled(rng, workload.state_tokens, workload.questions, size)
            times.append(
                (seconds(partial(ours.take, step, Progress(), {})), seconds(partial(stock.take, records)))
            )
        own, other = zip(*times[1:], strict=True)  # the first step of each is a warm-up
        ratio = median(theirs / mine for mine, theirs in times[1:])
        missed |= ratio < workload.target
        rates = f"{size / median(own):.2f} | {size / median(other):.2f}"
        print(f"| {workload.name} | {rates} | {ratio:.2f}x | {workload.target:g}x |", flush=True)
    return int(missed)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as folder:
        join_group(f"{folder}/rendezvous", 60, rank=0, world_size=1)
        sys.exit(main())
