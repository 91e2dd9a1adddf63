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

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoTokenizer

from branchwise.contract.records import Record
from branchwise.model.rendering import Renderer
from branchwise.model.tree.network import TreeNetwork
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.recipe.schema import SMALL_BACKBONE, Recipe
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.data.batches import Example, make_examples
from branchwise_pipelines.train.data.schedule import Step, every_row_in_turn, steps
from branchwise_pipelines.train.process_group import join_group
from branchwise_pipelines.train.run_folder import Progress
from branchwise_pipelines.train.worker import weights
from branchwise_pipelines.train.worker.loop import Learner
from timing import seconds
from workloads import questions, words

LABELS = {"choice": "billing", "noul": True, "score": 1}


@dataclass(frozen=True)
class Workload:
    name: str
    state_tokens: tuple[int, int]
    questions: int
    batch_size: int
    target: float

    def records(self, rng: random.Random) -> list[Record]:
        asked = [q | {"label": LABELS[q["type"]]} for q in questions(rng, max(3, self.questions)).values()]
        return [
            Record.model_validate(
                {
                    "state": words(rng, rng.randint(*self.state_tokens)),
                    "questions": {f"q{n}": asked[(row + n) % len(asked)] for n in range(self.questions)},
                }
            )
            for row in range(self.batch_size)
        ]


WORKLOADS = (
    Workload("8 questions, 256-token states", (256, 256), 8, 1, 3.0),
    Workload("1 question, 256-token states", (256, 256), 1, 3, 1.0),
    Workload("1 question, states of 10 to 100 tokens", (10, 100), 1, 12, 1.0),
)


class Stock:
    """One padded row for each question, with its options listed, and a linear head on its last token."""

    def __init__(self, backbone: str, train: Train) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(backbone, padding_side="right")
        lora = LoraConfig(
            r=train.lora_rank, lora_alpha=train.lora_alpha, target_modules=list(TreeNetwork.lora_targets)
        )
        self._model = get_peft_model(AutoModel.from_pretrained(backbone, dtype=torch.float32), lora).train()
        self._head = torch.nn.Linear(self._model.config.hidden_size, 4)
        self._trained = [p for p in (*self._model.parameters(), *self._head.parameters()) if p.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, lr=train.lr, fused=True)

    def take(self, records: list[Record]) -> None:
        asked = [(record.state, question) for record in records for question in record.questions.values()]
        rows = [
            f"Text: {state}\nQuestion: {q.instructions}\n"
            + (f"Options: {', '.join(q.criteria)}\n" if q.criteria else "")
            + "Answer:"
            for state, q in asked
        ]
        batch = self._tokenizer(rows, padding=True, return_tensors="pt")
        states = self._model(**batch, use_cache=False).last_hidden_state
        logits = self._head(states[range(len(rows)), batch["attention_mask"].sum(1) - 1])
        F.cross_entropy(logits, torch.tensor([question.gold() for _, question in asked])).backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()


def examples_of(records: list[Record], step: Step, renderer: Renderer) -> list[Example]:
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
    stock = Stock(recipe.backbone, recipe.train)
    rng = random.Random(0)
    pool = SimpleNamespace()
    missed = False
    model = weights.load(None, *describe_model(recipe), recipe, "lora")
    ours = Learner(recipe, pool, recipe.train.stages[0], model, None)

    print("| Workload | Branchwise, records/s | Stock | Ratio | Target |")
    for workload in WORKLOADS:
        size = workload.batch_size
        times = []
        for step in steps(
            Train(batch_size=size, epochs=arguments.repeats + 1), size, every_row_in_turn(size, 0)
        ):
            records = workload.records(rng)
            pool.examples = partial(examples_of, records)
            times.append(
                (seconds(partial(ours.take, step, Progress())), seconds(partial(stock.take, records)))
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
