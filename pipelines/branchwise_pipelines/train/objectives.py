"""Training objectives. Each returns one loss per question; the trainer sums them over a global count.

Shapes: Q questions, K the most outcomes, G draws. Logits are -inf past a question's outcomes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

SPHERICAL_WEIGHT = 0.75
RANKED_WEIGHT = 1.0


def log_probabilities(logits_QK: Tensor) -> Tensor:
    """Returns the log-softmax, with 0 past a question's outcomes so that a product with it is never NaN."""
    return logits_QK.log_softmax(-1).masked_fill(logits_QK.isneginf(), 0.0)


def cross_entropy(logits_QK: Tensor, targets_QK: Tensor) -> Tensor:
    return -(targets_QK * log_probabilities(logits_QK)).sum(-1)


def brier(logits_QK: Tensor, targets_QK: Tensor) -> Tensor:
    return (logits_QK.softmax(-1) - targets_QK).square().sum(-1)


def kl_divergence(logits_QK: Tensor, others_QK: Tensor) -> Tensor:
    return (logits_QK.softmax(-1) * (log_probabilities(logits_QK) - log_probabilities(others_QK))).sum(-1)


def symmetric_kl(logits_QK: Tensor, others_QK: Tensor) -> Tensor:
    return (kl_divergence(logits_QK, others_QK) + kl_divergence(others_QK, logits_QK)) / 2


def ranked_probability_score(probabilities: Tensor, targets: Tensor, levels: Tensor) -> Tensor:
    """Returns the RPS. Both running sums are 1 from the last level on, so padding adds nothing."""
    gaps = probabilities.cumsum(-1) - targets.cumsum(-1)
    return gaps.square().sum(-1) / (levels - 1).clamp(min=1)


def ranked(logits_QK: Tensor, targets_QK: Tensor, ordinal_Q: Tensor) -> Tensor:
    """Returns the ranked probability score where answers have an order, and Brier where they have none."""
    ordered_Q = ranked_probability_score(logits_QK.softmax(-1), targets_QK, (~logits_QK.isneginf()).sum(-1))
    return torch.where(ordinal_Q, ordered_Q, brier(logits_QK, targets_QK))


def proper_reward(logits: Tensor, targets_QK: Tensor, ordinal_Q: Tensor) -> Tensor:
    """Returns log plus spherical score, less the ranked score of a Score. The truth maximises each."""
    log_p = logits.log_softmax(-1)
    probabilities = log_p.exp()
    spherical = (targets_QK * probabilities).sum(-1) / probabilities.norm(dim=-1)
    # No floor: it would leave the most wrong answers with no gradient, and the score would not be proper.
    log_score = (targets_QK * log_p.clamp(min=torch.finfo(log_p.dtype).min)).sum(-1)
    reward = log_score + SPHERICAL_WEIGHT * spherical
    if not ordinal_Q.any():
        return reward
    distance = ranked_probability_score(probabilities, targets_QK, (~logits.isneginf()).sum(-1))
    return reward - RANKED_WEIGHT * distance * ordinal_Q


@dataclass(frozen=True)
class Reinforcement:
    """Each question's loss, with the mean and the variance of the rewards behind it."""

    loss_Q: Tensor
    reward_Q: Tensor
    reward_variance_Q: Tensor


def gaussian_policy(
    logits_QK: Tensor,
    reward: Callable[[Tensor], Tensor],
    noise_GQK: Tensor,
    sigma: float,
    reward_scale: float,
) -> Reinforcement:
    """REINFORCE on a Gaussian policy around the logits, with each question's mean reward as its baseline.

    `reward` takes the drawn logits (G, Q, K) to (G, Q), and `noise_GQK` is standard normal. `reward_scale`
    is one number for the whole step: dividing each question by its own spread would weigh a near miss like
    a gross one, and the optimum would no longer be the true probabilities.
    """
    rewards_GQ = reward(logits_QK.detach().add(noise_GQK, alpha=sigma))
    gains_GQ = rewards_GQ - rewards_GQ[0]  # so that equal rewards give exactly 0, which Adam cannot magnify
    centred_GQ = gains_GQ - gains_GQ.mean(0)
    # The gradient of a draw's log-density is its noise over sigma.
    ascent_QK = (centred_GQ[..., None] * noise_GQK).mean(0) / (sigma * (reward_scale + 1e-6))
    # Moving all logits together changes no reward, so that part of the estimate is only noise.
    real_QK = ~logits_QK.isneginf()
    finite_QK = logits_QK.masked_fill(~real_QK, 0.0)
    centred_QK = (finite_QK - finite_QK.sum(-1, keepdim=True) / real_QK.sum(-1, keepdim=True)) * real_QK
    loss_Q = -(ascent_QK * centred_QK).sum(-1)
    return Reinforcement(loss_Q, rewards_GQ.mean(0), centred_GQ.square().mean(0))


def draw_answers(logits_QK: Tensor, uniform_QG: Tensor) -> Tensor:
    """Returns one answer from the model's own distribution for each number in [0, 1)."""
    drawn_QG = torch.searchsorted(logits_QK.detach().softmax(-1).cumsum(-1), uniform_QG, right=True)
    return drawn_QG.minimum((~logits_QK.isneginf()).sum(-1, keepdim=True) - 1)


def paired_reward(logits_QK: Tensor, targets_QK: Tensor, drawn_QG: Tensor) -> Reinforcement:
    """REINFORCE where each drawn answer earns for being right and pays for each other draw that agrees.

    The expected gradient is Brier's. Without the payment, all mass would go to the likeliest answer.
    """
    draws = drawn_QG.shape[1]
    log_p_QK = log_probabilities(logits_QK)
    p_QK = logits_QK.detach().softmax(-1)
    counts_QK = torch.zeros_like(p_QK).scatter_add(1, drawn_QG, torch.ones_like(drawn_QG, dtype=p_QK.dtype))
    agreeing_QG = (counts_QK.gather(1, drawn_QG) - 1) / (draws - 1)
    rewards_QG = 2 * (targets_QK.gather(1, drawn_QG) - agreeing_QG)
    # A draw's baseline is its expected reward given the others, so it does not depend on the draw itself.
    p_QG = p_QK.gather(1, drawn_QG)
    others_QG = (p_QG.sum(1, keepdim=True) - p_QG) / (draws - 1)
    advantages_QG = rewards_QG - 2 * ((p_QK * targets_QK).sum(1, keepdim=True) - others_QG)
    loss_Q = -(advantages_QG * log_p_QK.gather(1, drawn_QG)).mean(1)
    return Reinforcement(loss_Q, rewards_QG.mean(1), advantages_QG.square().mean(1))


def outcome_cross_entropy(logits_QK: Tensor, actions_Q: Tensor, outcomes_Q: Tensor) -> Tensor:
    """Returns the cross-entropy on all that feedback tells: the answer was this action, or another."""
    log_p_QK = logits_QK.log_softmax(-1)
    log_right_Q = log_p_QK.gather(1, actions_Q[:, None])[:, 0]
    log_wrong_Q = log_p_QK.scatter(1, actions_Q[:, None], -torch.inf).logsumexp(-1)
    return -(outcomes_Q * log_right_Q + (1 - outcomes_Q) * log_wrong_Q)


def importance_weights(logits_QK: Tensor, actions_Q: Tensor, propensities_Q: Tensor, clip: float) -> Tensor:
    """Returns how much more often the model would take each logged action than the logging policy did."""
    p_Q = logits_QK.detach().softmax(-1).gather(1, actions_Q[:, None])[:, 0]
    return (p_Q / propensities_Q).clamp(max=clip)


def logged_reinforce(
    logits_QK: Tensor, actions_Q: Tensor, advantages_Q: Tensor, propensities_Q: Tensor, clip: float
) -> Tensor:
    log_p_Q = log_probabilities(logits_QK).gather(1, actions_Q[:, None])[:, 0]
    return -importance_weights(logits_QK, actions_Q, propensities_Q, clip) * advantages_Q * log_p_Q


def td_targets(logits_TQK: Tensor, outcomes_QK: Tensor, td_lambda: float) -> Tensor:
    """Returns targets for T prefixes: the outcome for the last, and for each other a mix of what follows."""
    targets = [outcomes_QK]
    for next_QK in logits_TQK.detach().softmax(-1)[1:].flip(0):
        targets.append((1 - td_lambda) * next_QK + td_lambda * targets[-1])
    return torch.stack(targets[::-1])
