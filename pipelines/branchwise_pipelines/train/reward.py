"""A user's own reward: a function of one question's probabilities, the question and its record."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from branchwise.contract.records import LabelledQuestion
from branchwise.errors import InputError
from branchwise_pipelines.recipe.functions import UserFunction
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.data.batches import Example


def _keyed_by_outcome(question: LabelledQuestion) -> dict[str, Any]:
    """Returns the question's dump, with answers spelled as the probabilities' keys are, whatever its type."""
    asked = question.model_dump()
    outcomes = asked["outcomes"] = question.outcomes
    if question.is_labelled:
        asked["label"] = outcomes[question.gold()]
        asked["target"] = dict(zip(outcomes, question.distribution(), strict=True))
    if question.feedback:
        asked["feedback"]["action"] = outcomes[question.action()]
    return asked


@dataclass(frozen=True)
class Reward(UserFunction):
    """The function that a stage with `objective: reward` maximises."""

    takes_arrays: bool = False
    """Whether one call takes all of a question's draws."""

    def compute(
        self, logits_GQK: Tensor, examples: Sequence[Example], positions: Sequence[int] | None = None
    ) -> Tensor:
        """Returns (G, Q) rewards for G draws of the examples' questions, or of those at `positions`."""
        questions = [
            (example, name)
            for example in examples
            for name in [*example.record.questions] * example.record.num_prefixes
        ]
        if positions is not None:
            questions = [questions[position] for position in positions]
        draws_QGK = logits_GQK.softmax(-1).transpose(0, 1).cpu().double().numpy()
        records: dict[int, dict[str, Any]] = {}
        rewards = []
        for (example, name), draws_GK in zip(questions, draws_QGK, strict=True):
            if example.row not in records:
                records[example.row] = example.record.model_dump()
            question = example.record.questions[name]
            call = self._call_on_array if self.takes_arrays else self._call_on_each
            try:
                rewards.append(call(draws_GK[:, : len(question.outcomes)], question, records[example.row]))
            except InputError as error:
                raise InputError(
                    f"On the question {name!r} about {example.record.state!r:.80}: {error}\n"
                    "Once the reward is mended, --resume goes on from the last checkpoint."
                ) from None
        return logits_GQK.new_tensor(np.stack(rewards, 1))

    def _call_on_each(self, draws_GK: np.ndarray, question: LabelledQuestion, record: object) -> np.ndarray:
        asked, outcomes = _keyed_by_outcome(question), question.outcomes
        draws = (dict(zip(outcomes, draw, strict=True)) for draw in draws_GK.tolist())
        return np.array([self._number(self.call(draw, asked, record)) for draw in draws])

    def _call_on_array(self, draws_GK: np.ndarray, question: LabelledQuestion, record: object) -> np.ndarray:
        value = self.call(draws_GK, _keyed_by_outcome(question), record)
        with suppress(TypeError, ValueError):
            rewards_G = np.array(value, dtype=float)
            if rewards_G.shape == (len(draws_GK),) and np.isfinite(rewards_G).all():
                return rewards_G
        raise InputError(
            f"{self.name}() returned {value!r:.80}. With `reward_arrays`, return a finite number for each "
            f"row of the probabilities, of which there were {len(draws_GK)}."
        )

    def _number(self, value: Any) -> float:
        if not (hasattr(value, "__float__") and math.isfinite(value)):
            raise InputError(f"{self.name}() returned {value!r:.80}. Return a finite number.")
        return float(value)


def load_rewards(recipe: Recipe) -> dict[str, Reward]:
    return {stage.reward: Reward.named(stage.reward) for stage in recipe.train.stages if stage.reward}
