"""Logistic regression under a penalty that held-out rows choose.

Shapes: N rows, E their width, C = E + 1, whose last column is the bias, K outcomes, F folds. The last fold
holds no training row out, and so is the fit that is kept.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from branchwise.contract.records import LabelledQuestion, Record
from branchwise.quality.inputs import DenseInputs
from branchwise.quality.solver import Problem, Solution, Targets

FOLDS = 5
# Past the first number of rows, only enough folds are tried to hold out the second.
MAX_WHOLLY_HELD_OUT = 6000
MIN_HELD_OUT = 1900
# A held-out row judges a fit only if that fit has seen this many rows with its label.
MIN_ALIKE = 2
# It suits sentence vectors and words, from 2 labels an outcome to over 100. Noisy labels need more.
USUAL_PENALTY = 0.03
PENALTIES = (USUAL_PENALTY, 0.3, 3.0, 30.0)
# Calibration comes later, so a fit is judged at its best of these.
_TEMPERATURES = (0.35, 0.5, 0.6, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0)
ITERATIONS = 30
MAX_ITERATIONS = 100


def find_fold(record: Record) -> int:
    """Goes by the hash's high bits, since its low ones chose the split."""
    return (record.split_hash() >> 32) % FOLDS


@dataclass
class QuestionLabels:
    """What is known of one question's answer in each row."""

    outcomes: list[str]
    """The order of the classifier's rows. Records may list the same options in any order."""
    right: list[np.ndarray] = field(default_factory=list)
    """The mass on each outcome."""
    wrong: dict[int, tuple[int, float]] = field(default_factory=dict)
    """By row, an action that feedback speaks against, and the mass against it."""
    weights: list[float] = field(default_factory=list)
    """A row of weight 0 only judges the fit."""
    folds: list[int] = field(default_factory=list)
    """The fold that holds the row out, or -1 for none."""

    def append(
        self, question: LabelledQuestion, record: Record, times: float = 1, can_judge: bool = True
    ) -> None:
        """Adds a row. One that the model being changed has trained on cannot judge a fit."""
        right = dict(zip(question.outcomes, question.distribution(), strict=True))
        if question.feedback and not question.is_labelled:
            action = question.outcomes[question.action()]
            right[action] = question.feedback.outcome
            self.wrong[len(self.right)] = self.outcomes.index(action), 1 - question.feedback.outcome
        self.right.append(np.array([right[outcome] for outcome in self.outcomes], np.float32))
        self.weights.append(times * record.weight)
        self.folds.append(find_fold(record) if times and can_judge else -1)

    def append_example(self, outcome: int) -> None:
        """Adds a made-up row, which every fold trains on and none is judged by."""
        self.right.append(np.eye(len(self.outcomes), dtype=np.float32)[outcome])
        self.weights.append(min(self.weights))
        self.folds.append(-1)


class Folds:
    """Which rows each fold trains on and answers, and the loss by which its answers are judged."""

    def __init__(self, labels: QuestionLabels) -> None:
        right_NK = torch.from_numpy(np.stack(labels.right))
        wrong_NK = torch.zeros_like(right_NK)
        for row, (action, mass) in labels.wrong.items():
            wrong_NK[row, action] = mass
        self.targets = Targets(right_NK[:, None], wrong_NK[:, None] if labels.wrong else None)
        weights_N = torch.tensor(labels.weights, dtype=torch.float32)
        self.is_training_N = weights_N > 0
        weights_N /= weights_N[self.is_training_N].mean()

        self.ids_N = torch.tensor(labels.folds)
        held_out_NF = self.ids_N[:, None] == self.ids_N[self.ids_N >= 0].unique()
        if self.is_training_N.sum() > MAX_WHOLLY_HELD_OUT:
            held_before = (~self.is_training_N).sum() + held_out_NF.sum(0).cumsum(0) - held_out_NF.sum(0)
            held_out_NF = held_out_NF[:, held_before < MIN_HELD_OUT]
        self.held_out_NF = torch.cat([held_out_NF, ~self.is_training_N[:, None]], 1)
        self.training_NF = weights_N[:, None] * ~self.held_out_NF
        self.answered = self.held_out_NF.any(1).nonzero()[:, 0]
        """The rows that a fold holds out."""

        # Holding out one of a label's two rows teaches the fit against that label, so such rows would always
        # favour learning nothing.
        alike_NF = right_NK @ (right_NK.T @ (~self.held_out_NF).float())
        alike_NF[list(labels.wrong)] = MIN_ALIKE
        judges_N = (self.held_out_NF & (alike_NF >= MIN_ALIKE)).any(1)
        self.judging = (judges_N * weights_N.where(self.is_training_N, 1))[self.answered]
        """The weight of each answered row's loss."""

    @cached_property
    def answered_targets(self) -> Targets:
        return self.targets.select(self.answered)

    def take_held_out(self, logits_NFK: Tensor) -> Tensor:
        """Returns each answered row's logits, from the fold that has not seen it."""
        return logits_NFK[self.answered, self.held_out_NF[self.answered].float().argmax(1)]

    def judge(self, held_out_logits: Tensor) -> Tensor:
        """Returns each answered row's weighted loss."""
        return self.judging * self.answered_targets.losses(held_out_logits[:, None].log_softmax(2))[:, 0]


def is_clearly_less(losses: Tensor, others: Tensor, errors: float = 1.0) -> bool:
    """Whether their sum is less by that many standard errors. It never is where no row is held out."""
    gaps = others - losses
    return bool(gaps.sum() > errors * (gaps - gaps.mean()).norm())


def solve_at_best_penalty(problem: Problem, folds: Folds) -> tuple[Solution, float]:
    """Raises the penalty for as long as the held-out rows clearly gain."""

    def judge(solution: Solution) -> Tensor:
        logits = folds.take_held_out(solution.logits_NFK)
        return min(
            (folds.judge(logits / temperature) for temperature in _TEMPERATURES),
            key=lambda losses: float(losses.sum()),
        )

    best, chosen = problem.solve(PENALTIES[0], ITERATIONS), PENALTIES[0]
    for penalty in PENALTIES[1:] if folds.judging.any() else ():
        solution = problem.solve(penalty, ITERATIONS)
        if not is_clearly_less(judge(solution), judge(best)):
            break
        best, chosen = solution, penalty
    return best, chosen


@dataclass
class LabelledVectors(QuestionLabels):
    """The rows of one question, each with its state's vector."""

    vectors: list[Tensor] = field(default_factory=list)

    def add(self, vector: Tensor, question: LabelledQuestion, record: Record, times: float = 1) -> None:
        self.append(question, record, times)
        self.vectors.append(vector)

    def pose(self) -> tuple[Problem, DenseInputs, Folds]:
        folds = Folds(self)
        inputs = DenseInputs(torch.stack(self.vectors).float(), folds.is_training_N)
        return Problem(inputs, folds.targets, folds.training_NF), inputs, folds


@dataclass(frozen=True)
class Regression:
    """A fitted classifier."""

    weights_KC: Tensor
    penalty: float


def out_of_fold(rows: LabelledVectors, penalty: float) -> Tensor:
    """Returns (N, K): each row's logits, from a fit that has seen neither it nor its group."""
    _, inputs, folds = rows.pose()
    ids_N = folds.ids_N % FOLDS
    training_NF = folds.training_NF[:, -1:] * (ids_N[:, None] != torch.arange(FOLDS))
    solution = Problem(inputs, folds.targets, training_NF).solve(penalty, MAX_ITERATIONS)
    return solution.logits_NFK[torch.arange(len(ids_N)), ids_N]


def fit_regression(rows: LabelledVectors) -> Regression:
    problem, inputs, folds = rows.pose()
    solution, penalty = solve_at_best_penalty(problem, folds)
    last = problem.select(-1).solve(
        penalty, ITERATIONS, Solution(*(part[:, -1:].clone() for part in solution))
    )
    change = inputs.as_change(last.weights_DFK[:, 0])
    return Regression(torch.cat([change.vectors_DK.T, change.bias_K[:, None]], 1), penalty)
