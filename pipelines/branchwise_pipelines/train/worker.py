"""The training loop that every worker runs."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from branchwise.contract.records import Record
from branchwise.datasets import read_manifest, read_split
from branchwise.errors import BranchwiseError
from branchwise.home import staged
from branchwise.model import checkpoint
from branchwise.model.forest import Forest
from branchwise.model.manifest import Manifest
from branchwise.model.network import DecisionModel
from branchwise.model.tokens import TextEncoder
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.augment import rewordings_of
from branchwise_pipelines.train.batches import Example, deal, make_examples
from branchwise_pipelines.train.distributed import gathered, start_engine
from branchwise_pipelines.train.loss import pack_loss
from branchwise_pipelines.train.order import row_order
from branchwise_pipelines.train.schedule import steps
from branchwise_pipelines.trained_recipe import write_trained_recipe

REWARD_SCALE_MEMORY = 0.9


@dataclass(frozen=True)
class Assignment:
    recipe: Recipe
    manifest: Manifest
    encoder: TextEncoder
    dataset: Path
    out: Path
    progress: Any
    """A Ray queue. Rank 0 puts each step's metrics there, so no worker waits for MLflow."""


def train_worker(config: dict[str, Assignment]) -> None:
    job = config["assignment"]
    train, seed = job.recipe.train, job.recipe.seed
    rank, num_workers = dist.get_rank(), dist.get_world_size()
    table = read_split(job.dataset / "train")

    torch.manual_seed(seed)
    model = DecisionModel(job.manifest.spec, job.encoder)
    model.add_lora(train.lora_rank, train.lora_alpha)
    engine = start_engine(model.train(), train)

    if rank == 0:
        job.progress.put((0, "training", {}))
    reward_variance: float | None = None
    trained_rows: set[int] = set()
    order, rewordings = (
        row_order(table["source"].to_numpy(), job.recipe.sources, seed),
        rewordings_of(job.recipe),
    )
    for step in steps(train, len(table), order):
        started = time.perf_counter()
        records = [Record.model_validate_json(table["record"][row].as_py()) for row in step.rows]
        examples = make_examples(records, step, model, seed, rewordings)
        dealt = deal(examples, num_workers, train.pack_tokens)
        num_questions = sum(len(example.record.questions) for example in examples)
        # Taken from earlier steps, so that it depends on neither the packing nor the workers.
        reward_scale = step.sigma * (1.0 if reward_variance is None else math.sqrt(reward_variance))

        sums = torch.zeros(3, device=engine.device)
        for number in range(max(map(len, dealt))):
            # A worker short of packs runs filler at no weight: one collective fewer would hang the rest.
            is_filler = number >= len(dealt[rank])
            pack = (
                [min(examples, key=lambda e: e.rendered.forest_tokens)] if is_filler else dealt[rank][number]
            )
            logits = engine([question for example in pack for question in example.rendered.questions])
            loss, pack_sums = pack_loss(logits, pack, step, seed, reward_scale)
            # DeepSpeed averages over workers; the loss is a sum over the global question count.
            engine.backward(loss * (0.0 if is_filler else num_workers / num_questions))
            if not is_filler:
                sums += pack_sums

        dist.all_reduce(sums)
        mean_loss, reward, variance = (sums / num_questions).tolist()
        if not math.isfinite(mean_loss):
            raise BranchwiseError(f"The loss is not finite at step {step.number}. Lower train.lr.")
        for group in engine.optimizer.param_groups:
            group["lr"] = step.lr
        engine.step()
        trained_rows.update(step.rows)

        metrics = {"loss": mean_loss, "lr": step.lr}
        metrics["tokens_per_second"] = _count_tokens(dealt) / (time.perf_counter() - started)
        if (norm := engine.get_global_grad_norm()) is not None:
            metrics["gradient_norm"] = float(norm)
        if step.stage.objective == "rlcd":
            metrics |= {"reward": reward, "sigma": step.sigma}
            latest = variance / step.sigma**2
            earlier = latest if reward_variance is None else reward_variance
            reward_variance = REWARD_SCALE_MEMORY * earlier + (1 - REWARD_SCALE_MEMORY) * latest
        if rank == 0:
            job.progress.put((step.number, step.stage.objective, metrics))

    with gathered(model):
        if rank == 0:
            with staged(job.out) as scratch:
                hashes = table["state_hash"].take(sorted(trained_rows)).to_pylist()
                checkpoint.save(model, job.manifest, hashes, scratch)
                write_trained_recipe(job.recipe, read_manifest(job.dataset), scratch)


def _count_tokens(dealt: list[list[list[Example]]]) -> int:
    packs = (pack for share in dealt for pack in share)
    return sum(
        Forest(path for example in pack for path in example.rendered.paths).num_tokens for pack in packs
    )
