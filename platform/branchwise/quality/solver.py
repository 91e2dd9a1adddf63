"""Logistic regression by L-BFGS, for several folds at once, on dense or sparse inputs.

The logits are linear in the weights, so a line search needs no product with the inputs.

Shapes: N rows, D inputs, K outcomes, F folds, X any number of columns.
"""

from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

HISTORY = 6
# Small folds are solved together, for less overhead. Past this many weights they take turns, for less memory.
MAX_WEIGHTS_AT_ONCE = 2**21
_MAX_HALVINGS = 20
_SUFFICIENT_DECREASE = 1e-4
_TOLERANCE = 1e-6


class Inputs(Protocol):
    """A matrix (N, D), known by its products."""

    @property
    def width(self) -> int: ...

    def multiply(self, weights_DX: Tensor) -> Tensor: ...

    def multiply_transposed(self, gradients_NX: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Targets:
    """What is known of each row's answer. Its shape is (N, F, K), or (N, 1, K) for all the folds alike."""

    right: Tensor
    """The mass on each outcome."""
    wrong: Tensor | None = None
    """The mass against each outcome, where feedback says only that an action was wrong."""

    def select(self, rows: Tensor) -> "Targets":
        return Targets(self.right[rows], None if self.wrong is None else self.wrong[rows])

    def losses(self, log_p_NFK: Tensor) -> Tensor:
        losses_NF = -(self.right * log_p_NFK).sum(2)
        if self.wrong is None:
            return losses_NF
        return losses_NF - (self.wrong * (-log_p_NFK.expm1()).clamp(min=1e-12).log()).sum(2)

    def gradients(self, log_p_NFK: Tensor) -> Tensor:
        """Returns the losses' gradients by the logits."""
        p_NFK = log_p_NFK.exp()
        pulls = self.right
        if self.wrong is not None:
            pulls = pulls - self.wrong * p_NFK / (-log_p_NFK.expm1()).clamp(min=1e-12)
        return p_NFK.mul_(pulls.sum(2, keepdim=True)).sub_(pulls)


class Solution(NamedTuple):
    """Each fold's weights, and its logits for every row."""

    weights_DFK: Tensor
    logits_NFK: Tensor


def _dot(first: Tensor, second: Tensor) -> float:
    return float(first.view(-1) @ second.view(-1))


@dataclass(frozen=True)
class Problem:
    """A loss for each fold, to which `solve` adds a penalty on the weights' squares."""

    inputs: Inputs
    targets: Targets
    weights_NF: Tensor
    offsets_NK: Tensor | None = None
    basis: Tensor | None = None
    """If given, the weights for the outcomes are combinations of its orthonormal rows."""
    mask_DFK: Tensor | None = None
    """If given, the only weights that may move."""

    def _multiply(self, weights_DFK: Tensor) -> Tensor:
        return self.inputs.multiply(weights_DFK.flatten(1)).unflatten(1, weights_DFK.shape[1:])

    def _evaluate(self, logits_NFK: Tensor) -> tuple[float, Tensor]:
        log_p_NFK = logits_NFK.log_softmax(2)
        return float((self.weights_NF * self.targets.losses(log_p_NFK)).double().sum()), log_p_NFK

    def data_gradient(self, log_p_NFK: Tensor) -> Tensor:
        by_logit = self.targets.gradients(log_p_NFK).mul_(self.weights_NF[..., None])
        if self.basis is not None:
            by_logit = by_logit @ (self.basis.T @ self.basis)
        gradient = self.inputs.multiply_transposed(by_logit.flatten(1)).unflatten(1, by_logit.shape[1:])
        return gradient if self.mask_DFK is None else gradient.mul_(self.mask_DFK)

    def solve(self, penalty: float, iterations: int, start: Solution | None = None) -> Solution:
        """Returns each fold's weights of least loss."""
        num_folds = self.weights_NF.shape[1]
        if self.inputs.width * num_folds * self.targets.right.shape[2] <= MAX_WEIGHTS_AT_ONCE or start:
            return self._search(penalty, iterations, start)
        solutions = [self.select(fold)._search(penalty, iterations) for fold in range(num_folds)]
        return Solution(*(torch.cat(parts, 1) for parts in zip(*solutions, strict=True)))

    def select(self, fold: int) -> "Problem":
        def take(tensor: Tensor) -> Tensor:
            return tensor if tensor.shape[1] == 1 else tensor[:, fold, None]

        targets = replace(self.targets, right=take(self.targets.right))
        mask_DFK = None if self.mask_DFK is None else take(self.mask_DFK)
        return replace(self, targets=targets, weights_NF=take(self.weights_NF), mask_DFK=mask_DFK)

    def _search(self, penalty: float, iterations: int, start: Solution | None = None) -> Solution:
        num_rows, num_folds = self.weights_NF.shape
        shape = num_folds, self.targets.right.shape[2]
        weights = start.weights_DFK.clone() if start else torch.zeros(self.inputs.width, *shape)
        logits = start.logits_NFK if start else torch.zeros(num_rows, *shape)
        if self.offsets_NK is not None and not start:
            logits += self.offsets_NK[:, None]
        loss, log_p = self._evaluate(logits)
        gradient = self.data_gradient(log_p).add_(weights, alpha=penalty)
        history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=HISTORY)
        for _ in range(iterations):
            step = _choose_step(gradient, history)
            slope, along, length = _dot(gradient, step), _dot(weights, step), _dot(step, step)
            if -slope <= _TOLERANCE * loss * bool(history):
                break
            change = self._multiply(step)
            for halvings in range(_MAX_HALVINGS):
                size = 0.5**halvings
                tried = logits.add(change, alpha=size)
                new_loss, log_p = self._evaluate(tried)
                rise = new_loss - loss + penalty * size * (along + size * length / 2)
                if rise <= _SUFFICIENT_DECREASE * size * slope:
                    break
            else:
                break  # what is left to gain is below the rounding
            weights += step.mul_(size)
            logits, loss, earlier = tried, new_loss, gradient
            gradient = self.data_gradient(log_p).add_(weights, alpha=penalty)
            turn = torch.sub(gradient, earlier, out=earlier)
            if (curvature := _dot(step, turn)) > 0:
                history.append((step, turn, curvature))
        return Solution(weights, logits)


def _choose_step(gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]]) -> Tensor:
    """Returns the Newton step, as the recent steps and their changes of gradient estimate it."""
    if not history:
        return -gradient / gradient.norm().clamp(min=1)
    step = -gradient
    shares = []
    for earlier, turn, curvature in reversed(history):
        shares.append(_dot(earlier, step) / curvature)
        step.sub_(turn, alpha=shares[-1])
    _, turn, curvature = history[-1]
    step *= curvature / _dot(turn, turn)
    for (earlier, turn, curvature), share in zip(history, reversed(shares), strict=True):
        step.add_(earlier, alpha=share - _dot(turn, step) / curvature)
    return step
