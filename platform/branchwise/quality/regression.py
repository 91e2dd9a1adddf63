"""Logistic regression on fixed vectors, fitted to convergence under a penalty that held-out rows choose.

Shapes: N rows, E their width, C = E + 1, whose last column is the bias, K outcomes, F folds.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.contract.records import LabelledQuestion, Record

FOLDS = 10
# Folds are tried until they hold this many rows, so a large set is fitted little more than once.
MIN_HELD_OUT = 1500
# A held-out row judges a fit only if that fit has seen this many rows with its label.
MIN_ALIKE = 2
# From the strongest, each fit starting where the last one ended.
PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0003)
# What suits sentence vectors, from 2 labels an outcome to over 100.
USUAL_PENALTY = 0.03
# Calibration comes later, so a fit is judged at its best of these.
_TEMPERATURES = (0.5, 0.6, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0)
_SEARCH_ITERATIONS = 25
_MAX_ITERATIONS = 300


@dataclass
class LabelledVectors:
    """The rows of one question: each state's vector, and what is known of its answer."""

    outcomes: list[str]
    """The order of the classifier's rows. Records may list the same options in any order."""
    vectors: list[Tensor] = field(default_factory=list)
    right: list[Tensor] = field(default_factory=list)
    """The mass on each outcome."""
    wrong: dict[int, tuple[int, float]] = field(default_factory=dict)
    """By row, an action that feedback speaks against, and the mass against it."""
    weights: list[float] = field(default_factory=list)
    folds: list[int] = field(default_factory=list)
    only_judges: list[bool] = field(default_factory=list)

    def add(
        self,
        vector: Tensor,
        question: LabelledQuestion,
        record: Record,
        times: float = 1,
        only_judges: bool = False,
    ) -> None:
        """Adds a row. If any `only_judges`, those alone choose the penalty, in place of cross-validation."""
        right = dict(zip(question.outcomes, question.distribution(), strict=True))
        if question.feedback and not question.is_labelled:
            action = question.outcomes[question.action()]
            right[action] = question.feedback.outcome
            self.wrong[len(self.vectors)] = self.outcomes.index(action), 1 - question.feedback.outcome
        self.vectors.append(vector)
        self.right.append(torch.tensor([right[outcome] for outcome in self.outcomes]))
        self.weights.append(times * record.weight)
        # By the hash's high bits, since its low ones chose the split.
        self.folds.append((record.split_hash() >> 32) % FOLDS)
        self.only_judges.append(only_judges)


@dataclass(frozen=True)
class Regression:
    """A fitted classifier, and how fits like it answered rows that they had not seen."""

    weights_KC: Tensor
    penalty: float
    loss: float
    """The mean over the training rows, without the penalty."""
    held_out_rows: list[int]
    held_out_logits: Tensor
    """A row for each. One tensor, since every view of it would be pickled with all its storage."""


class _Problem:
    """The loss of a change to a classifier, on vectors that are centred and scaled to condition it."""

    def __init__(self, rows: LabelledVectors, prior_KC: Tensor, is_training_N: Tensor) -> None:
        vectors_NE = torch.stack(rows.vectors).float()
        self._centre_E = vectors_NE[is_training_N].mean(0)
        centred_NE = vectors_NE - self._centre_E
        self._spread = float(centred_NE[is_training_N].square().sum(1).mean().sqrt().clamp(min=0.01))
        self._inputs_NC = F.pad(centred_NE / self._spread, (0, 1), value=1.0)
        self._prior_KN = prior_KC @ F.pad(vectors_NE, (0, 1), value=1.0).T
        self._right_KN = torch.stack(rows.right, 1)
        self._logged = torch.tensor(list(rows.wrong), dtype=torch.long)
        self._actions = torch.tensor([action for action, _ in rows.wrong.values()], dtype=torch.long)
        self._against = torch.tensor([mass for _, mass in rows.wrong.values()])

    def logits(self, change_FKC: Tensor) -> Tensor:
        return self._prior_KN + change_FKC @ self._inputs_NC.T

    def losses(self, logits_FKN: Tensor) -> Tensor:
        """Returns (F, N)."""
        log_p_FKN = logits_FKN.log_softmax(1)
        losses_FN = -(self._right_KN * log_p_FKN).sum(1)
        if not len(self._logged):
            return losses_FN
        others = -log_p_FKN[:, self._actions, self._logged].expm1()
        return losses_FN.index_add(1, self._logged, -self._against * others.clamp(min=1e-12).log())

    def solved(self, start_FKC: Tensor, weights_FN: Tensor, penalty: float, iterations: int) -> Tensor:
        """Returns the change of least loss for each row of weights, all found in one search."""
        change_FKC = start_FKC.clone().requires_grad_()
        optimizer = torch.optim.LBFGS(
            [change_FKC],
            max_iter=iterations,
            tolerance_grad=1e-3 * penalty,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            data = (weights_FN * self.losses(self.logits(change_FKC))).double().sum()
            total = data + penalty / 2 * change_FKC.square().double().sum()
            total.backward()
            return total.detach()

        optimizer.step(objective)
        return change_FKC.detach()

    def on_raw_vectors(self, change_KC: Tensor) -> Tensor:
        weights_KE = change_KC[:, :-1] / self._spread
        return torch.cat([weights_KE, (change_KC[:, -1] - weights_KE @ self._centre_E)[:, None]], 1)


def _mask_held_out(rows: LabelledVectors) -> Tensor:
    """Returns (F, N): whether each fold's fit is judged on the row."""
    if any(rows.only_judges):
        return torch.tensor([rows.only_judges])
    folds_N = torch.tensor(rows.folds)
    held_out_FN = folds_N == folds_N.unique()[:, None]
    short_of_enough = int((held_out_FN.sum(1).cumsum(0) < MIN_HELD_OUT).sum())
    return held_out_FN[: short_of_enough + 1]


def _judges(rows: LabelledVectors, held_out_FN: Tensor) -> Tensor:
    """Returns (N): whether the row helps to choose the penalty.

    Holding out one of a label's two rows teaches the fit against that label, so such rows would always
    favour learning nothing.
    """
    if any(rows.only_judges):
        return held_out_FN[0]
    right_NK = torch.stack(rows.right)
    alike_FN = (~held_out_FN).float() @ right_NK @ right_NK.T
    alike_FN[:, list(rows.wrong)] = MIN_ALIKE
    return (held_out_FN & (alike_FN >= MIN_ALIKE)).any(0)


@dataclass(frozen=True)
class _Attempt:
    """The folds' fits under one penalty."""

    penalty: float
    mean_change_1KC: Tensor
    unseen_KN: Tensor
    """Each row's logits, from the one fit that has not seen it."""
    losses: Tensor
    """Of the rows that judge it, weighted."""


def _chosen(attempts: list[_Attempt]) -> _Attempt:
    """Returns the attempt nearest the usual penalty, of those within a standard error of the best."""
    best = min(attempts, key=lambda attempt: float(attempt.losses.sum()))

    def is_as_good(attempt: _Attempt) -> bool:
        gaps = attempt.losses - best.losses
        error_of_the_sum = (gaps - gaps.mean()).norm()  # 0 where no row is held out
        return bool(gaps.sum() <= error_of_the_sum)

    return min(filter(is_as_good, attempts), key=lambda fit: abs(math.log(fit.penalty / USUAL_PENALTY)))


def out_of_fold(rows: LabelledVectors, prior_KC: Tensor, penalty: float, folds: int) -> Tensor:
    """Returns (N, K): each row's logits, from a fit that has seen neither it nor its group."""
    weights_N = torch.tensor(rows.weights)
    problem = _Problem(rows, prior_KC, torch.ones(len(weights_N), dtype=torch.bool))
    held_out_FN = torch.tensor(rows.folds) % folds == torch.arange(folds)[:, None]
    training_FN = weights_N / weights_N.mean() * ~held_out_FN
    change_FKC = problem.solved(
        torch.zeros(folds, *prior_KC.shape), training_FN, penalty, 3 * _SEARCH_ITERATIONS
    )
    return (problem.logits(change_FKC) * held_out_FN[:, None]).sum(0).T


def fit_regression(rows: LabelledVectors, prior_KC: Tensor) -> Regression:
    """Fits a classifier. The penalty pulls it towards `prior_KC`."""
    is_training_N = ~torch.tensor(rows.only_judges)
    problem = _Problem(rows, prior_KC, is_training_N)
    weights_N = torch.tensor(rows.weights)
    weights_N /= weights_N[is_training_N].mean()
    held_out_FN = _mask_held_out(rows)

    change_FKC = torch.zeros(len(held_out_FN), *prior_KC.shape)
    judges_N = _judges(rows, held_out_FN)
    attempts: list[_Attempt] = []
    for penalty in PENALTIES:
        change_FKC = problem.solved(change_FKC, weights_N * ~held_out_FN, penalty, _SEARCH_ITERATIONS)
        unseen_1KN = (problem.logits(change_FKC) * held_out_FN[:, None]).sum(0, keepdim=True)
        heated = [(weights_N * problem.losses(unseen_1KN / heat))[0, judges_N] for heat in _TEMPERATURES]
        losses = min(heated, key=lambda losses: float(losses.sum()))
        attempts.append(_Attempt(penalty, change_FKC.mean(0, keepdim=True), unseen_1KN[0], losses))
        if penalty <= USUAL_PENALTY and losses.sum() >= attempts[-2].losses.sum():
            break
    chosen = _chosen(attempts)

    training_1N = (weights_N * is_training_N)[None]
    final_1KC = problem.solved(chosen.mean_change_1KC, training_1N, chosen.penalty, _MAX_ITERATIONS)
    mean_loss = float((training_1N * problem.losses(problem.logits(final_1KC))).sum() / training_1N.sum())
    weights_KC = prior_KC + problem.on_raw_vectors(final_1KC[0])
    held_out_rows = held_out_FN.any(0).nonzero()[:, 0]
    held_out_logits = chosen.unseen_KN.T[held_out_rows]
    return Regression(weights_KC, chosen.penalty, mean_loss, held_out_rows.tolist(), held_out_logits)
