"""The loss of a run that began in format version 1, so that resuming it changes nothing that it learns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from branchwise_pipelines.train import objectives
from branchwise_pipelines.train.data.batches import Example
from branchwise_pipelines.train.run_folder import V1_NOISE_DRAWS
from branchwise_pipelines.train.worker.loss import StepLoss

LOG_FLOOR = -9.21
MIN_SPREAD = 0.25


class StepLossV1(StepLoss):
    """Its draws are independent, and its `rlcd` has a floor, a running scale and cross-entropy beside it."""

    def _cross_entropy_weight(self) -> float:
        stage = self.step.stage
        weight = stage.cross_entropy_weight
        return float(stage.objective == "rlcd") if weight is None else weight

    def _noise(
        self, pack: Sequence[Example], positions: list[int], size: int, device: torch.device
    ) -> Tensor:
        draws = self.step.stage.noise_draws or V1_NOISE_DRAWS
        noise_QKG = self._draw(pack, lambda rng, count: rng.standard_normal((count, draws), dtype=np.float32))
        return noise_QKG[positions, :size].permute(2, 0, 1).to(device)

    def _proper_reward(self, logits_GQK: Tensor, targets_QK: Tensor, ordinal_Q: Tensor) -> Tensor:
        below_GQ = (targets_QK * (LOG_FLOOR - logits_GQK.log_softmax(-1)).relu()).sum(-1)
        return objectives.proper_reward(logits_GQK, targets_QK, ordinal_Q) + below_GQ

    def _scale(self) -> float:
        return self.reward_scale if self.reward else max(self.reward_scale, self.step.sigma * MIN_SPREAD)
