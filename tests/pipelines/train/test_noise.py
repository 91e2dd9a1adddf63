"""The noise keeps REINFORCE unbiased, and cuts its variance."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from branchwise_pipelines.train.noise import Noise, count_draws
from branchwise_pipelines.train.objectives import gaussian_policy, proper_reward

CPU = torch.device("cpu")


def over_steps(steps, draws, size):
    """(G, steps, K): one question's noise at each step."""
    rng = np.random.default_rng(0)
    return torch.cat([Noise.draw(rng, draws, 1, size).select([0], CPU) for _ in range(steps)], 1)


def estimate(logits_K, reward, noise_GQK, sigma):
    logits_QK = logits_K.repeat(noise_GQK.shape[1], 1).requires_grad_()
    loss_Q = gaussian_policy(logits_QK, reward, noise_GQK, sigma, 1.0).loss_Q
    return -torch.autograd.grad(loss_Q.sum(), logits_QK)[0]


@pytest.mark.parametrize(("draws", "size"), [(2, 1), (2, 3), (3, 2), (4, 4), (6, 5), (64, 2)])
def test_each_draw_alone_is_standard_normal(draws, size):
    noise = over_steps(2000, draws, size)
    assert noise.sum(0).abs().max() < 1e-4
    for drawn in (noise[0, :, 0], noise[-1, :, -1], noise[0].sum(1) / size**0.5):
        gaps = Normal(0, 1).cdf(drawn.sort().values) - torch.linspace(0, 1, 2000)
        assert gaps.abs().max() < 0.044  # Kolmogorov's bound at 0.1%


@pytest.mark.parametrize("draws", [2, 3, 4, 64])
def test_the_gradient_of_a_stepped_reward_is_unbiased(draws):
    sigma, logits = 0.7, torch.tensor([0.0, 0.8, -0.3])
    noise = over_steps(2000, draws, 3)
    estimates = estimate(logits, lambda drawn: (drawn[..., 0] > drawn[..., 1]).float(), noise, sigma)
    slope = Normal(0, sigma * 2**0.5).log_prob(logits[0] - logits[1]).exp()
    errors = (estimates.mean(0) - slope * torch.tensor([1, -1, 0])).abs()
    assert (errors < 4 * estimates.std(0) / 2000**0.5).all()


def test_equal_rewards_give_no_gradient_at_all():
    noise = over_steps(20, 78, 77)
    rewards = torch.linspace(-7, 7, 20).expand(78, 20)
    assert not estimate(torch.zeros(77), lambda _: rewards, noise, 0.1).any()


@pytest.mark.parametrize("size", [2, 10, 77, 255])
def test_the_default_draws_have_little_variance_on_any_menu(size):
    torch.manual_seed(0)
    logits = torch.randn(size, requires_grad=True)
    reward = partial(proper_reward, targets_QK=torch.eye(size)[1:2], ordinal_Q=torch.tensor([False]))
    (exact,) = torch.autograd.grad(reward(logits).sum(), logits)

    def squared_error(noise):
        return (estimate(logits.detach(), reward, noise, 0.4) - exact).square().sum(
            1
        ).mean() / exact.square().sum()

    noise = over_steps(40, count_draws(size), size)
    assert squared_error(noise) < 0.06
    if size > 2:
        assert squared_error(noise) < squared_error(torch.randn_like(noise)) / 3
