import math
from functools import partial
from itertools import product

import pytest
import torch

from branchwise_pipelines.train import objectives
from branchwise_pipelines.train.objectives import cross_entropy, proper_reward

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


@pytest.mark.parametrize("size", [2, 5, 255])
@pytest.mark.parametrize("is_ordinal", [False, True])
def test_the_truth_earns_the_most_reward_even_for_rare_answers(size, is_ordinal):
    torch.manual_seed(size)
    truth = (6 * torch.randn(20, size, dtype=torch.float64)).log_softmax(-1).requires_grad_()
    reward = partial(proper_reward, targets_QK=truth.detach().exp(), ordinal_Q=torch.full((20,), is_ordinal))
    assert torch.autograd.grad(reward(truth).sum(), truth)[0].abs().max() < 1e-12
    assert (reward(truth + torch.randn(50, 20, size)) < reward(truth)).all()


def test_the_sampled_gradient_climbs_the_reward():
    torch.manual_seed(0)
    logits = torch.tensor([[1.0, -0.5, 0.3, PADDING]], requires_grad=True)
    target, ordinal = torch.tensor([[0.0, 1.0, 0.0, 0.0]]), torch.tensor([True])
    reward = partial(proper_reward, targets_QK=target, ordinal_Q=ordinal)
    policy = objectives.gaussian_policy(
        logits, reward, torch.randn(100_000, 1, 4), sigma=0.05, reward_scale=2.0
    )
    (sampled,) = torch.autograd.grad(policy.loss_Q.sum(), logits)
    (exact,) = torch.autograd.grad(proper_reward(logits[:, :3], target[:, :3], ordinal).sum(), logits)
    torch.testing.assert_close(sampled, -exact / 2.0, atol=0.01, rtol=0)


def compute_logits(*rows):
    return torch.tensor(rows).log().requires_grad_()


def test_brier_and_the_ranked_score_by_hand():
    logits, targets = compute_logits(*[[0.2, 0.3, 0.5, 0.0]] * 2), torch.tensor([[0.0, 0.5, 0.5, 0.0]] * 2)
    assert objectives.brier(logits, targets).tolist() == pytest.approx([0.08, 0.08])
    ranked = objectives.ranked(logits, targets, torch.tensor([True, False]))
    assert ranked.tolist() == pytest.approx([0.2**2 / 2, 0.08])


def test_the_divergences_by_hand():
    one, other = compute_logits([0.5, 0.5, 0.0]), compute_logits([0.25, 0.75, 0.0])
    forward, backward = math.log(4 / 3) / 2, 0.25 * math.log(0.5) + 0.75 * math.log(1.5)
    assert objectives.kl_divergence(one, other).item() == pytest.approx(forward)
    symmetric = objectives.symmetric_kl(one, other)
    assert symmetric.item() == pytest.approx((forward + backward) / 2)
    assert all(g.isfinite().all() and g.abs().sum() > 0 for g in torch.autograd.grad(symmetric, [one, other]))


def test_the_gaussian_policy_by_hand():
    logits, noise = torch.zeros(1, 2, requires_grad=True), torch.tensor([[[2.0, 0.0]], [[0.0, 2.0]]])
    policy = objectives.gaussian_policy(logits, lambda drawn: drawn.argmax(-1).float(), noise, 0.5, 2.0)
    policy.loss_Q.backward()
    # The draws are (0.5, -0.5) and (-0.5, 0.5), with advantages of -1/4 and 1/4.
    assert logits.grad[0].tolist() == pytest.approx([0.5, -0.5], abs=1e-5)
    assert (policy.reward_Q.item(), policy.reward_variance_Q.item()) == (0.5, 0.25)


def test_the_paired_reward_by_hand():
    result = objectives.paired_reward(
        compute_logits([0.25, 0.75]), torch.tensor([[1.0, 0.0]]), torch.tensor([[0, 0, 1]])
    )
    rewards, baselines = [1 / 3, 1 / 3, 0], [-1 / 6, -1 / 6, 0]
    assert result.reward_Q.item() == pytest.approx(sum(rewards))
    assert result.loss_Q.item() == pytest.approx(-2 * (rewards[0] - baselines[0]) * math.log(0.25))


@pytest.mark.parametrize("draws", [2, 3, 4])
@pytest.mark.parametrize("target", [[0.0, 1.0, 0.0, 0.0], [0.1, 0.2, 0.7, 0.0]])
def test_the_paired_rewards_expected_gradient_is_briers(draws, target):
    logits = torch.tensor([[0.3, -1.0, 0.8, PADDING]], dtype=torch.float64, requires_grad=True)
    target, every = (
        torch.tensor([target], dtype=torch.float64),
        torch.tensor(list(product(range(3), repeat=draws))),
    )
    chances = logits.detach().softmax(-1)[0, every].prod(1)
    losses = objectives.paired_reward(
        logits.expand(len(every), 4), target.expand(len(every), 4), every
    ).loss_Q
    (expected,) = torch.autograd.grad(chances @ losses, logits)
    torch.testing.assert_close(expected, *torch.autograd.grad(objectives.brier(logits, target), logits))


def test_answers_are_drawn_by_their_chances_and_never_from_the_padding():
    drawn = objectives.draw_answers(compute_logits([0.25, 0.75, 0.0]), torch.tensor([[0.0, 0.24, 0.26, 1.0]]))
    assert drawn.tolist() == [[0, 0, 1, 1]]


def test_feedback_by_hand():
    logits, actions = compute_logits(*[[0.2, 0.3, 0.5, 0.0]] * 2), torch.tensor([0, 2])
    partial_losses = objectives.outcome_cross_entropy(logits, actions, torch.tensor([0.0, 1.0]))
    assert partial_losses.tolist() == pytest.approx([-math.log(0.8), -math.log(0.5)])
    losses = objectives.logged_reinforce(
        logits, actions, torch.tensor([-0.5, 0.5]), torch.tensor([0.4, 0.01]), 10
    )
    assert losses.tolist() == pytest.approx([0.5 * 0.5 * math.log(0.2), -10 * 0.5 * math.log(0.5)])


def test_logged_reinforce_follows_the_true_gradient_whatever_the_logging_policy():
    logits, logging = compute_logits([0.2, 0.3, 0.5]), torch.tensor([0.7, 0.2, 0.1])
    outcomes = torch.tensor([0.0, 1.0, 0.0])
    losses = objectives.logged_reinforce(logits.expand(3, 3), torch.arange(3), outcomes - 0.4, logging, 100)
    true = -logits.softmax(-1)[0] @ outcomes
    torch.testing.assert_close(
        torch.autograd.grad(logging @ losses, logits), torch.autograd.grad(true, logits)
    )


@pytest.mark.parametrize(("td_lambda", "yes"), [(0, [0.4, 0.8, 1]), (0.5, [0.65, 0.9, 1]), (1, [1, 1, 1])])
def test_td_targets_by_hand(td_lambda, yes):
    logits = compute_logits([0.9, 0.1], [0.6, 0.4], [0.2, 0.8])[:, None]
    targets = objectives.td_targets(logits, torch.tensor([[0.0, 1.0]]), td_lambda)
    assert targets[:, 0, 1].tolist() == pytest.approx(yes)
    assert not targets.requires_grad
