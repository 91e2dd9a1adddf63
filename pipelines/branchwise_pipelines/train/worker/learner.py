"""One training step: examples, forward, loss, backward and update. It needs neither Ray nor DeepSpeed."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from branchwise.errors import BranchwiseError
from branchwise_pipelines.train.data.batches import Example
from branchwise_pipelines.train.data.schedule import Step
from branchwise_pipelines.train.ranks import from_every_worker, world_size
from branchwise_pipelines.train.reward import Reward
from branchwise_pipelines.train.run_folder import Progress
from branchwise_pipelines.train.worker.loss import StepLoss
from branchwise_pipelines.train.worker.passes import Passes

REWARD_SCALE_MEMORY = 0.9
MAX_NAMED = 10


@dataclass(frozen=True)
class Learner:
    """Takes optimizer steps on one model, in step with any other workers."""

    make_examples: Callable[[Step], list[Example]]
    name_row: Callable[[int], str]
    """Returns a row's file and line."""
    passes: Passes
    update: Callable[[float, float], float]
    """Applies the gradients at the head's rate and the backbone's, and returns their norm before clipping."""
    seed: int = 0
    reward: Reward | None = None
    loss_class: type[StepLoss] = StepLoss

    def take(
        self, step: Step, progress: Progress, anchors: Mapping[int, Tensor], anchored: Container[int] = ()
    ) -> dict[str, float]:
        """Takes one step, and returns its metrics. `StepLoss` explains the anchors."""
        self.passes.start_step()
        examples = self.make_examples(step)
        num_questions = sum(len(example.asked) for example in examples)
        # Taken from earlier steps, so that it depends on neither the packing nor the workers.
        spread = math.sqrt(progress.reward_variance or 1.0)
        compute_loss = self.loss_class(
            step, examples, self.seed, step.sigma * spread, anchors, self.reward, anchored
        )

        sums = torch.zeros(3, dtype=torch.float64)
        non_finite: set[int] = set()
        for pack, logits, counts in self.passes.each_pack(examples):
            result = compute_loss(logits, pack)
            # DeepSpeed averages over workers; the loss is a sum over the global question count.
            scale = world_size() / num_questions if counts else 0.0
            self.passes.engine.backward(result.loss * scale)
            if counts:
                sums += result.sums.cpu()
                non_finite.update(result.non_finite_rows)

        gathered = from_every_worker((sums.tolist(), non_finite))
        sums_by_worker, non_finite_by_worker = zip(*gathered, strict=True)
        non_finite = set().union(*non_finite_by_worker)
        if non_finite:
            suspects = [example for example in examples if example.row in non_finite]
            raise self._failure("loss", step, self._at_fault(suspects))
        loss, reward, variance = (sum(column) / num_questions for column in zip(*sums_by_worker, strict=True))

        norm = self.update(step.head_lr, step.lr)
        if not 0 <= norm < math.inf:  # DeepSpeed reports some overflows as -1
            raise self._failure("gradient", step, examples)

        metrics = {"loss": loss, "lr": step.lr, "head_lr": step.head_lr, "gradient_norm": norm}
        metrics |= self.passes.measure_speed()
        if step.stage.objective in ("rlcd", "paired", "reward"):
            metrics["reward"] = reward
        if step.stage.objective in ("rlcd", "reward"):
            metrics["sigma"] = step.sigma
            latest = variance / step.sigma**2
            earlier = progress.reward_variance or latest
            progress.reward_variance = REWARD_SCALE_MEMORY * earlier + (1 - REWARD_SCALE_MEMORY) * latest
        return metrics

    def _at_fault(self, suspects: Sequence[Example]) -> Sequence[Example]:
        """Returns the suspects that give a NaN when run alone, or else all. A NaN spreads within its pack."""
        faulty = [each for each in suspects if self.passes.logits([each])[0].softmax(-1).isnan().any()]
        return faulty or suspects

    def _failure(self, what: str, step: Step, examples: Sequence[Example]) -> BranchwiseError:
        places = [self.name_row(row) for row in sorted({example.row for example in examples})]
        lines = places[:MAX_NAMED]
        if len(places) > MAX_NAMED:
            lines.append(f"and {len(places) - MAX_NAMED} more")
        return BranchwiseError(
            f"The {what} is not finite at step {step.number}. Check these records and their weights, or "
            "lower the stage's lr:" + "".join(f"\n  {line}" for line in lines)
        )
