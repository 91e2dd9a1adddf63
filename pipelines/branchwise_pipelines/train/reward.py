"""A user's own reward: a function of one question's probabilities, the question and its record."""

import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

from torch import Tensor

from branchwise.contract.records import LabelledQuestion
from branchwise.errors import InputError
from branchwise_pipelines.recipe.functions import UserFunction
from branchwise_pipelines.train.data.batches import Example


def _keyed_by_outcome(question: LabelledQuestion) -> dict[str, Any]:
    """Returns the question's dump, with answers spelled as the probabilities' keys are, whatever its type."""
    asked = question.model_dump()
    outcomes = question.outcomes
    if question.is_labelled:
        asked["label"] = outcomes[question.gold()]
        asked["target"] = dict(zip(outcomes, question.distribution(), strict=True))
    if question.feedback:
        asked["feedback"]["action"] = outcomes[question.action()]
    return asked


class Reward(UserFunction):
    """The function that a stage with `objective: reward` maximises."""

    def of(self, logits_GQK: Tensor, examples: Sequence[Example]) -> Tensor:
        """Returns (G, Q) rewards for G draws of the examples' Q questions."""
        draws_of = iter(logits_GQK.softmax(-1).transpose(0, 1).tolist())
        rewards = []
        for example in examples:
            record = example.record.model_dump()
            for name, question in [*example.record.questions.items()] * example.record.num_prefixes:
                outcomes = question.outcomes
                asked = _keyed_by_outcome(question)
                draws = (dict(zip(outcomes, draw, strict=False)) for draw in next(draws_of))
                try:
                    rewards.append([self._number(self.call(draw, asked, record)) for draw in draws])
                except InputError as error:
                    raise InputError(
                        f"On the question {name!r} about {example.record.state!r:.80}: {error}\n"
                        "Once the reward is mended, --resume goes on from the last checkpoint."
                    ) from None
        return logits_GQK.new_tensor(rewards).T

    def _number(self, value: object) -> float:
        if not (isinstance(value, SupportsFloat) and math.isfinite(value)):
            raise InputError(f"{self.name}() returned {value!r:.80}. Return a finite number.")
        return float(value)
