"""A step's labels as tensors, and its loss under the stage's objective, one pack at a time.

Shapes: Q questions, K the most outcomes, G draws, F the questions that have only feedback.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise_pipelines.train import objectives
from branchwise_pipelines.train.data.batches import Example
from branchwise_pipelines.train.data.schedule import Step
from branchwise_pipelines.train.noise import Noise, count_draws
from branchwise_pipelines.train.objectives import Reinforcement, cross_entropy, outcome_cross_entropy
from branchwise_pipelines.train.reward import Reward

# For a reward that is called once a draw, where each draw costs Python's time.
SEPARATE_DRAWS = 16
# Keeps the noise's key apart from those of a row's draws, which begin with the seed and the step too.
NOISE_STREAM = 2**31

QuestionKey = tuple[int, int]
"""A record's row, and a question's position among those that it asks."""


@dataclass(frozen=True)
class Labels:
    """What is known of the right answers to some examples' questions: targets, or logged feedback."""

    targets_QK: Tensor
    """All zeros where there is only feedback."""
    weights_Q: Tensor
    ordinal_Q: Tensor
    logged_F: Tensor
    """The positions of the F among the Q."""
    actions_F: Tensor
    outcomes_F: Tensor
    propensities_F: Tensor

    @classmethod
    def build(cls, examples: Sequence[Example], device: torch.device | None = None) -> Self:
        asked = [question for example in examples for question in example.asked]
        logged = {
            position: question.feedback
            for position, question in enumerate(asked)
            if question.feedback and not question.is_labelled
        }
        tensors = (
            pad_sequence([torch.tensor(question.distribution()) for question in asked], batch_first=True),
            torch.tensor([example.record.weight for example in examples for _ in example.asked]),
            torch.tensor([question.type == "score" for question in asked]),
            torch.tensor(list(logged), dtype=torch.long),
            torch.tensor([asked[position].action() for position in logged], dtype=torch.long),
            torch.tensor([feedback.outcome for feedback in logged.values()]),
            torch.tensor([feedback.propensity for feedback in logged.values()]),
        )
        return cls(*(tensor.to(device) for tensor in tensors))

    def on_feedback(self, values_Q: Tensor, values_F: Tensor) -> Tensor:
        """Returns `values_Q`, with `values_F` in place for the questions that have only feedback."""
        return values_Q.index_put((self.logged_F,), values_F)

    def cross_entropy(self, logits_QK: Tensor) -> Tensor:
        partial_F = outcome_cross_entropy(logits_QK[self.logged_F], self.actions_F, self.outcomes_F)
        return self.on_feedback(cross_entropy(logits_QK, self.targets_QK), partial_F)


@dataclass(frozen=True)
class PackLoss:
    """The loss of one pack, with what the step reports about it."""

    loss: Tensor
    """Summed over its questions."""
    sums: Tensor
    """The sums of cross-entropy, reward and reward variance."""
    non_finite_rows: list[int]


@dataclass(frozen=True)
class StepLoss:
    """The loss of a step's packs. It holds all they need from beyond themselves, alike on every worker."""

    step: Step
    examples: Sequence[Example]
    seed: int
    reward_scale: float
    """How much the draws' rewards have varied, by which a user's reward is divided."""
    anchors: Mapping[int, Tensor]
    """By row, the starting model's logits for the record as this step asks it."""
    reward: Reward | None = None
    anchored: Container[int] = ()
    """The rows that aim at their anchors, whatever their labels and the objective."""

    def __call__(self, all_logits: Tensor, pack: Sequence[Example]) -> PackLoss:
        stage = self.step.stage
        by_example = all_logits.split([example.num_rendered for example in pack])
        asked_logits = [
            logits[: len(example.asked)] for example, logits in zip(pack, by_example, strict=True)
        ]
        logits_QK = torch.cat(asked_logits)
        labels = Labels.build(pack, all_logits.device)
        if stage.td_lambda < 1:
            labels = replace(labels, targets_QK=_bootstrapped(asked_logits, labels, pack, stage.td_lambda))

        supervised_Q = labels.cross_entropy(logits_QK)
        result = self._objective(logits_QK, labels, pack, supervised_Q)
        loss_Q = result.loss_Q
        if stage.objective != "cross_entropy":
            loss_Q = loss_Q + self._cross_entropy_weight() * supervised_Q
        if any(example.copies for example in pack):
            disagreement_Q = torch.cat(list(map(_disagreement, pack, by_example)))
            loss_Q = loss_Q + stage.permutation_weight * disagreement_Q
        if any(example.row in self.anchored for example in pack):
            loss_Q = self._held_near_the_start(loss_Q, asked_logits, pack)
        loss_Q = labels.weights_Q * loss_Q

        rows = [example.row for example in pack for _ in example.asked]
        return PackLoss(
            loss_Q.sum(),
            torch.stack([supervised_Q, result.reward_Q, result.reward_variance_Q]).detach().sum(1),
            [row for row, is_finite in zip(rows, loss_Q.isfinite().tolist(), strict=True) if not is_finite],
        )

    def _cross_entropy_weight(self) -> float:
        return self.step.stage.cross_entropy_weight or 0.0

    def _held_near_the_start(
        self, loss_Q: Tensor, asked_logits: Sequence[Tensor], pack: Sequence[Example]
    ) -> Tensor:
        """Returns the losses, with each anchored row's KL from its anchor in place of its own."""
        losses = list(loss_Q.split(list(map(len, asked_logits))))
        for index, (example, logits) in enumerate(zip(pack, asked_logits, strict=True)):
            if example.row in self.anchored:
                start = self.anchors[example.row][: len(logits)].to(logits.device)
                losses[index] = objectives.kl_divergence(start, logits[:, : start.shape[1]])
        return torch.cat(losses)

    def _objective(
        self, logits_QK: Tensor, labels: Labels, pack: Sequence[Example], supervised_Q: Tensor
    ) -> Reinforcement:
        """Returns the stage's own loss. A question that the objective cannot use gets cross-entropy."""
        stage = self.step.stage
        targets_QK = labels.targets_QK
        zeros_Q = torch.zeros_like(supervised_Q)
        match stage.objective:
            case "cross_entropy":
                return Reinforcement(supervised_Q, zeros_Q, zeros_Q)
            case "feedback":
                loss_Q = labels.on_feedback(supervised_Q, self._feedback(logits_QK, labels, pack))
                return Reinforcement(loss_Q, zeros_Q, zeros_Q)
            case "reward":
                return self._gaussian(logits_QK, labels, pack)
            case "brier":
                result = Reinforcement(objectives.brier(logits_QK, targets_QK), zeros_Q, zeros_Q)
            case "ranked":
                result = Reinforcement(
                    objectives.ranked(logits_QK, targets_QK, labels.ordinal_Q), zeros_Q, zeros_Q
                )
            case "rlcd":
                result = self._gaussian(logits_QK, labels, pack)
            case "paired":
                uniform = self._draw(pack, lambda rng, _: rng.random(stage.paired_draws, dtype=np.float32))
                drawn_QG = objectives.draw_answers(logits_QK, uniform.to(logits_QK.device))
                result = objectives.paired_reward(logits_QK, targets_QK, drawn_QG)
        return replace(result, loss_Q=labels.on_feedback(result.loss_Q, supervised_Q[labels.logged_F]))

    def _gaussian(self, logits_QK: Tensor, labels: Labels, pack: Sequence[Example]) -> Reinforcement:
        """Takes the questions of one size at a time, so that small ones do not pay for large ones."""
        positions_by_size = defaultdict(list)
        for position, (_, size) in enumerate(_list_questions(pack)):
            positions_by_size[size].append(position)
        columns_3Q = logits_QK.new_zeros(3, len(logits_QK))
        for size, positions in positions_by_size.items():
            if self.reward:
                reward = partial(self.reward.compute, examples=pack, positions=positions)
            else:
                targets_QK, ordinal_Q = labels.targets_QK[positions, :size], labels.ordinal_Q[positions]
                reward = partial(self._proper_reward, targets_QK=targets_QK, ordinal_Q=ordinal_Q)
            noise_GQK = self._noise(pack, positions, size, logits_QK.device)
            part = objectives.gaussian_policy(
                logits_QK[positions, :size], reward, noise_GQK, self.step.sigma, self._scale()
            )
            columns_3Q[:, positions] = torch.stack([part.loss_Q, part.reward_Q, part.reward_variance_Q])
        return Reinforcement(*columns_3Q)

    def _proper_reward(self, logits_GQK: Tensor, targets_QK: Tensor, ordinal_Q: Tensor) -> Tensor:
        return objectives.proper_reward(logits_GQK, targets_QK, ordinal_Q)

    def _scale(self) -> float:
        """Only a user's reward has unknown units. The built-in one is on cross-entropy's scale as it is."""
        return self.reward_scale if self.reward else 1.0

    def _noise(
        self, pack: Sequence[Example], positions: list[int], size: int, device: torch.device
    ) -> Tensor:
        """Returns (G, Q, K) draws for the pack's questions at those positions, which have `size` outcomes."""
        indices, noise = self._noise_by_size[size]
        questions = _list_questions(pack)
        return noise.select([indices[questions[position][0]] for position in positions], device)

    @cached_property
    def _noise_by_size(self) -> dict[int, tuple[dict[QuestionKey, int], Noise]]:
        """Drawn for the whole step, so that a question gets the same in any pack and on any worker."""
        indices_by_size: dict[int, dict[QuestionKey, int]] = defaultdict(dict)
        for key, size in _list_questions(self.examples):
            indices_by_size[size].setdefault(key, len(indices_by_size[size]))
        is_separate = self.reward and not self.reward.takes_arrays
        noise_by_size = {}
        for size, indices in indices_by_size.items():
            draws = self.step.stage.noise_draws or (SEPARATE_DRAWS if is_separate else count_draws(size))
            rng = np.random.default_rng([self.seed, self.step.number, size, NOISE_STREAM])
            noise_by_size[size] = indices, Noise.draw(rng, draws, len(indices), size)
        return noise_by_size

    def _draw(self, pack: Sequence[Example], draw: Callable[[Generator, int], np.ndarray]) -> Tensor:
        """Returns random draws keyed by record, so a question gets the same in any pack and on any worker."""
        draws = []
        for example in pack:
            rng = np.random.default_rng([self.seed, self.step.number, example.row])
            draws += [torch.from_numpy(draw(rng, len(question.outcomes))) for question in example.asked]
        return pad_sequence(draws, batch_first=True)

    @cached_property
    def _outcomes(self) -> Tensor:
        return Labels.build(self.examples).outcomes_F

    def _feedback(self, logits_QK: Tensor, labels: Labels, pack: Sequence[Example]) -> Tensor:
        stage = self.step.stage
        logits_FK = logits_QK[labels.logged_F]
        others = len(self._outcomes) - 1
        # The mean of the step's other outcomes, which cannot depend on this question's own action.
        baseline_F = (float(self._outcomes.sum()) - labels.outcomes_F) / others if others > 0 else 0.5
        loss_F = objectives.logged_reinforce(
            logits_FK,
            labels.actions_F,
            labels.outcomes_F - baseline_F,
            labels.propensities_F,
            stage.propensity_clip,
        )
        if not stage.anchor_weight:
            return loss_F
        rows = [row for example in pack for row in self.anchors[example.row][: len(example.asked)]]
        start_QK = pad_sequence(rows, batch_first=True, padding_value=-torch.inf).to(logits_QK.device)
        return loss_F + stage.anchor_weight * objectives.kl_divergence(logits_FK, start_QK[labels.logged_F])


def _list_questions(examples: Sequence[Example]) -> list[tuple[QuestionKey, int]]:
    """Returns each question that is asked, with its number of outcomes."""
    return [
        ((example.row, position), size)
        for example in examples
        for position, size in enumerate(example.rendered.outcome_counts[: len(example.asked)])
    ]


def _bootstrapped(
    asked_logits: Sequence[Tensor], labels: Labels, pack: Sequence[Example], td_lambda: float
) -> Tensor:
    targets = []
    known_targets = labels.targets_QK.split([len(logits) for logits in asked_logits])
    for example, logits, known in zip(pack, asked_logits, known_targets, strict=True):
        logits_TQK = logits.unflatten(0, (example.record.num_prefixes, -1))
        targets_TQK = objectives.td_targets(logits_TQK, known[: logits_TQK.shape[1]], td_lambda)
        targets.append(targets_TQK.flatten(0, 1))
    return torch.cat(targets)


def _disagreement(example: Example, logits: Tensor) -> Tensor:
    """Returns, for each question asked, its symmetric KL with its reordered copy, or 0."""
    questions = example.record.questions
    count = len(example.asked)
    values = list(logits.new_zeros(count))
    for (name, copy), copy_K in zip(example.copies.items(), logits[count:], strict=True):
        row = count - len(questions) + list(questions).index(name)
        positions = {outcome: position for position, outcome in enumerate(copy.outcomes)}
        order = [positions[outcome] for outcome in questions[name].outcomes]
        values[row] = objectives.symmetric_kl(logits[row, : len(order)], copy_K[order])
    return torch.stack(values)
