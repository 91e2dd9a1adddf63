"""Training objectives. Each returns one loss per question; the trainer sums them over a global count.

Shapes: Q questions, K the most outcomes, G noise draws. Logits are -inf past a question's outcomes.
"""

from dataclasses import dataclass

from torch import Tensor

LOG_FLOOR = -9.21  # log(1e-4): one wild draw must not drown the rest of its group
SPHERICAL_WEIGHT = 0.75
RANKED_WEIGHT = 1.0


def cross_entropy(logits_QK: Tensor, targets_QK: Tensor) -> Tensor:
    log_probabilities = logits_QK.log_softmax(-1).masked_fill(logits_QK.isneginf(), 0.0)
    return -(targets_QK * log_probabilities).sum(-1)


def ranked_probability_score(probabilities: Tensor, targets: Tensor, levels: Tensor) -> Tensor:
    """Both running sums are 1 from the last level on, so padding adds nothing."""
    gaps = probabilities.cumsum(-1) - targets.cumsum(-1)
    return gaps.square().sum(-1) / (levels - 1).clamp(min=1)


def proper_reward(logits: Tensor, targets_QK: Tensor, ordinal_Q: Tensor) -> Tensor:
    """Log plus spherical score, less the ranked score for Score questions. The truth maximises each."""
    probabilities = logits.softmax(-1)
    log_score = (targets_QK * logits.log_softmax(-1).clamp(min=LOG_FLOOR)).sum(-1)
    spherical = (targets_QK * probabilities).sum(-1) / probabilities.norm(dim=-1)
    ranked = ranked_probability_score(probabilities, targets_QK, (~logits.isneginf()).sum(-1))
    return log_score + SPHERICAL_WEIGHT * spherical - RANKED_WEIGHT * ranked * ordinal_Q


@dataclass(frozen=True)
class Reinforcement:
    loss_Q: Tensor
    reward_Q: Tensor
    reward_variance_Q: Tensor


def gaussian_rlcd(
    logits_QK: Tensor,
    targets_QK: Tensor,
    ordinal_Q: Tensor,
    noise_GQK: Tensor,
    sigma: float,
    reward_scale: float,
) -> Reinforcement:
    """REINFORCE on a Gaussian policy around the logits, with each question's mean reward as its baseline.

    `noise_GQK` is standard normal. `reward_scale` is one number for the whole step: dividing each
    question by its own spread would weigh a near miss like a gross one, and the optimum would no longer
    be the true probabilities.
    """
    real_QK = ~logits_QK.isneginf()
    noise_GQK = noise_GQK * real_QK * sigma
    noise_GQK = (noise_GQK - noise_GQK.sum(-1, keepdim=True) / real_QK.sum(-1, keepdim=True)) * real_QK
    rewards_GQ = proper_reward(logits_QK.detach() + noise_GQK, targets_QK, ordinal_Q)
    centred_GQ = rewards_GQ - rewards_GQ.mean(0)

    finite_QK = logits_QK.masked_fill(~real_QK, 0.0)
    surprise_GQ = (finite_QK.detach() + noise_GQK - finite_QK).square().sum(-1) / (2 * sigma**2)
    loss_Q = (centred_GQ / (reward_scale + 1e-6) * surprise_GQ).mean(0)
    return Reinforcement(loss_Q, rewards_GQ.mean(0), centred_GQ.square().mean(0))
