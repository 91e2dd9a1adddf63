"""A user's own reward: a function of one question's probabilities, the question and its record."""

import math
from collections.abc import Sequence
from typing import SupportsFloat

from torch import Tensor

from branchwise.errors import InputError
from branchwise_pipelines.train.batches import Example
from branchwise_pipelines.user_function import UserFunction


class Reward(UserFunction):
    def of(self, logits_GQK: Tensor, examples: Sequence[Example]) -> Tensor:
        """(G, Q) rewards for G draws of the examples' Q questions."""
        draws_of, rewards = iter(logits_GQK.softmax(-1).transpose(0, 1).tolist()), []
        for example in examples:
            record = example.record.model_dump()
            for question in example.asked:
                outcomes, asked = question.outcomes, question.model_dump()
                draws = (dict(zip(outcomes, draw, strict=False)) for draw in next(draws_of))
                rewards.append([self._number(self.call(draw, asked, record)) for draw in draws])
        return logits_GQK.new_tensor(rewards).T

    def _number(self, value: object) -> float:
        if not (isinstance(value, SupportsFloat) and math.isfinite(value)):
            raise InputError(f"{self.name}() returned {value!r:.80}. Return a finite number.")
        return float(value)
