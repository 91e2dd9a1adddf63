import math

import pytest
import torch

from branchwise.objectives import cross_entropy, gaussian_rlcd, proper_reward

PADDING = -math.inf


def test_cross_entropy_by_hand_with_padding():
    logits = torch.tensor([[0.0, math.log(3), PADDING], [0.0, 0.0, 0.0]], requires_grad=True)
    losses = cross_entropy(logits, torch.tensor([[0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]))
    assert losses.tolist() == pytest.approx([-(math.log(0.25) + math.log(0.75)) / 2, math.log(3)])
    losses.sum().backward()
    assert logits.grad[0].tolist() == pytest.approx([-0.25, 0.25, 0.0])


def test_the_reward_by_hand_counts_distance_only_for_scores():
    logits = torch.tensor([[0.2, 0.3, 0.5, 0.0]] * 2).log()
    rewards = proper_reward(logits, torch.tensor([[0.0, 0.0, 1.0, 0.0]] * 2), torch.tensor([False, True]))
    unordered = math.log(0.5) + 0.75 * 0.5 / math.sqrt(0.04 + 0.09 + 0.25)
    assert rewards.tolist() == pytest.approx([unordered, unordered - (0.2**2 + 0.5**2) / 2], abs=1e-6)


def test_the_sampled_gradient_climbs_the_reward():
    torch.manual_seed(0)
    logits = torch.tensor([[1.0, -0.5, 0.3, PADDING]], requires_grad=True)
    target, ordinal = torch.tensor([[0.0, 1.0, 0.0, 0.0]]), torch.tensor([True])
    policy = gaussian_rlcd(logits, target, ordinal, torch.randn(100_000, 1, 4), sigma=0.05, reward_scale=2.0)
    (sampled,) = torch.autograd.grad(policy.loss_Q.sum(), logits)
    (exact,) = torch.autograd.grad(proper_reward(logits[:, :3], target[:, :3], ordinal).sum(), logits)
    torch.testing.assert_close(sampled, -exact / 2.0, atol=0.01, rtol=0)


def test_rlcd_alone_learns_true_probabilities_from_hard_labels():
    torch.manual_seed(0)
    targets = torch.eye(3)[[0] * 140 + [1] * 40 + [2] * 20]
    logits = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([logits], lr=0.3)
    for _ in range(200):
        noise = torch.randn(4, 200, 3)
        policy = gaussian_rlcd(logits.expand(200, 3), targets, torch.zeros(200, dtype=bool), noise, 0.1, 1.0)
        optimizer.zero_grad()
        policy.loss_Q.mean().backward()
        optimizer.step()
    assert logits.softmax(-1).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.03)
