"""One optimizer step: the same on any number of workers, under any ZeRO stage and in any packs."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from branchwise.errors import BranchwiseError
from branchwise.model.network import DecisionModel
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train import zero
from branchwise_pipelines.train.batches import Example
from branchwise_pipelines.train.distributed import from_every_worker
from branchwise_pipelines.train.loss import StepLoss
from branchwise_pipelines.train.passes import HeadPasses, Passes
from branchwise_pipelines.train.pool import Pool
from branchwise_pipelines.train.reward import Reward
from branchwise_pipelines.train.run_folder import Progress
from branchwise_pipelines.train.schedule import Step
from branchwise_pipelines.train_settings import Stage

REWARD_SCALE_MEMORY = 0.9
# Once a model is nearly always right, the built-in reward hardly varies, and dividing would magnify noise.
LEAST_SPREAD = 0.25
MOST_NAMED = 10


class Learner:
    def __init__(
        self, recipe: Recipe, pool: Pool, stage: Stage, model: DecisionModel, reward: Reward | None
    ) -> None:
        self._recipe, self._pool, self._renderer = recipe, pool, model.renderer
        self._anchors: dict[int, dict[int, torch.Tensor]] = {}
        self.reward = reward
        self.engine: Any = zero.start_engine(model, recipe.train)
        self.engine.train()
        self.passes = (HeadPasses if stage.tune == "head" else Passes)(
            self.engine, model, recipe.train.pack_tokens
        )

    def anchor(self, steps: Iterable[Step]) -> None:
        """Keeps the model's present answers to those steps, in far less memory than a frozen copy of it."""
        for step in steps:
            logits = self.passes.logits(self._pool.examples(step, self._renderer))
            self._anchors[step.number] = dict(zip(step.rows, logits, strict=True))

    def take(self, step: Step, progress: Progress) -> dict[str, float]:
        """Returns its metrics."""
        started, tokens_before, seed = time.perf_counter(), self.passes.tokens, self._recipe.seed
        examples, anchors = self._pool.examples(step, self._renderer), self._anchors.pop(step.number, {})
        num_questions = sum(len(example.asked) for example in examples)
        # Taken from earlier steps, so that it depends on neither the packing nor the workers.
        spread = math.sqrt(progress.reward_variance or 1.0)
        reward_scale = step.sigma * (spread if self.reward else max(spread, LEAST_SPREAD))
        loss_of = StepLoss(step, examples, seed, reward_scale, anchors, self.reward)

        sums, non_finite = torch.zeros(3, dtype=torch.float64), set[int]()
        for pack, logits, counts in self.passes.each_pack(examples):
            result = loss_of(logits, pack)
            # DeepSpeed averages over workers; the loss is a sum over the global question count.
            self.engine.backward(result.loss * (counts * dist.get_world_size() / num_questions))
            if counts:
                sums += result.sums.cpu()
                non_finite.update(result.non_finite_rows)
        reports = from_every_worker((sums.tolist(), non_finite))
        if non_finite := set().union(*(rows for _, rows in reports)):
            raise self._failure("loss", step, self._at_fault([e for e in examples if e.row in non_finite]))
        loss, reward, variance = (sum(own[n] for own, _ in reports) / num_questions for n in range(3))

        norm = zero.update(self.engine, self._recipe.train, step.head_lr, step.lr)
        if not 0 <= norm < math.inf:  # DeepSpeed reports some overflows as -1
            raise self._failure("gradient", step, examples)

        metrics = {"loss": loss, "lr": step.lr, "head_lr": step.head_lr, "gradient_norm": norm}
        metrics["tokens"] = self.passes.tokens - tokens_before
        metrics["seconds"] = time.perf_counter() - started
        metrics["tokens_per_second"] = metrics["tokens"] / metrics["seconds"]
        if step.stage.objective in ("rlcd", "paired", "reward"):
            metrics["reward"] = reward
        if step.stage.objective in ("rlcd", "reward"):
            metrics["sigma"], latest = step.sigma, variance / step.sigma**2
            earlier = progress.reward_variance or latest
            progress.reward_variance = REWARD_SCALE_MEMORY * earlier + (1 - REWARD_SCALE_MEMORY) * latest
        return metrics

    def _at_fault(self, suspects: Sequence[Example]) -> Sequence[Example]:
        """A NaN spreads to the rest of its pack, so each is run again alone."""
        alone = ((example, self.passes.logits([example])[0]) for example in suspects)
        return [example for example, logits in alone if logits.softmax(-1).isnan().any()] or suspects

    def _failure(self, what: str, step: Step, examples: Sequence[Example]) -> BranchwiseError:
        places = [self._pool.place(row) for row in sorted({example.row for example in examples})]
        more = [f"and {len(places) - MOST_NAMED} more"] * (len(places) > MOST_NAMED)
        return BranchwiseError(
            f"The {what} is not finite at step {step.number}. Check these records and their weights, or "
            "lower the stage's lr:" + "".join(f"\n  {place}" for place in [*places[:MOST_NAMED], *more])
        )
