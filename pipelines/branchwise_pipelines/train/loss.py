"""One pack's loss under a stage's objective, summed over its questions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise.objectives import cross_entropy, gaussian_rlcd
from branchwise_pipelines.train.batches import Example
from branchwise_pipelines.train.schedule import Step


def pack_loss(
    logits_QK: Tensor, pack: Sequence[Example], step: Step, seed: int, reward_scale: float
) -> tuple[Tensor, Tensor]:
    """The loss, and the sums of cross-entropy, reward and reward variance."""
    device, stage = logits_QK.device, step.stage
    questions = [(example, question) for example in pack for question in example.record.questions.values()]
    targets = [torch.tensor(question.distribution()) for _, question in questions]
    targets_QK = pad_sequence(targets, batch_first=True).to(device)
    weights_Q = torch.tensor([example.record.weight for example, _ in questions], device=device)

    supervised_Q = cross_entropy(logits_QK, targets_QK)
    loss_Q, reward_Q, variance_Q = supervised_Q, torch.zeros_like(weights_Q), torch.zeros_like(weights_Q)
    if stage.objective == "rlcd":
        ordinal_Q = torch.tensor([question.type == "score" for _, question in questions], device=device)
        noise_GQK = _noise(pack, step, seed).to(device)
        policy = gaussian_rlcd(logits_QK, targets_QK, ordinal_Q, noise_GQK, step.sigma, reward_scale)
        loss_Q = policy.loss_Q + stage.cross_entropy_weight * supervised_Q
        reward_Q, variance_Q = policy.reward_Q, policy.reward_variance_Q
    return (weights_Q * loss_Q).sum(), torch.stack([supervised_Q, reward_Q, variance_Q]).detach().sum(1)


def _noise(pack: Sequence[Example], step: Step, seed: int) -> Tensor:
    """Keyed by record, so a question gets the same noise in any pack and on any worker."""
    draws = []
    for example in pack:
        generator = np.random.default_rng([seed, step.number, example.row])
        for question in example.rendered.questions:
            shape = (question.num_outcomes, step.stage.noise_draws)
            draws.append(torch.from_numpy(generator.standard_normal(shape, dtype=np.float32)))
    return pad_sequence(draws, batch_first=True).permute(2, 0, 1)
