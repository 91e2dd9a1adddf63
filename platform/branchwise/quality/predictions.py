"""A model's answer to one labelled question."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from branchwise.contract.records import LabelledQuestion, Record
from branchwise.errors import BranchwiseError
from branchwise.formats.manifest import Calibration
from branchwise.model.engine import vectors_in


@dataclass
class Prediction:
    """A model's raw logits for one labelled question, with the record that asked it."""

    place: str
    record: Record
    question_id: str
    logits: Tensor
    group: int
    turn: int | None = None
    """For a conversation, how many turns had been read."""
    letter_is_right: bool | None = None
    """Whether the untrained backbone answered rightly. None where it was not asked."""
    frozen_is_right: bool | None = None
    """The same, for the frozen-encoder baseline."""
    vector: np.ndarray | None = None
    """The state's, for the guard."""
    own_answer: int | None = None
    """If the larger model gave the logits, what the small one had answered."""

    @property
    def question(self) -> LabelledQuestion:
        return self.record.questions[self.question_id]

    @property
    def type(self) -> str:
        return self.question.type

    @property
    def state(self) -> Any:
        return self.record.state[: self.turn] if self.turn else self.record.state

    @property
    def target(self) -> Tensor:
        return torch.tensor(self.question.distribution(), dtype=torch.float64)

    @cached_property
    def gold(self) -> int:
        return self.question.gold()

    @cached_property
    def answer(self) -> int:
        return int(self.logits.argmax())

    def log_probabilities(self, calibration: Calibration) -> np.ndarray:
        temperature = calibration.temperature_for(self.type, len(self.logits))
        return (self.logits.double() / temperature).log_softmax(-1).numpy()


def predictions_of(place: str, record: Record, rows: Sequence[Tensor]) -> Iterator[Prediction]:
    """Yields a record's predictions. `rows` are the logits for `Renderer.render_record`."""
    asked = product(range(1, record.num_prefixes + 1), record.questions)
    group = record.split_hash()
    vectors = vectors_in(rows)
    for (count, question_id), logits in zip(asked, rows, strict=True):
        if not logits.isfinite().all():
            raise BranchwiseError(f"{place}: the model's answer to {question_id!r} is not finite.")
        turn = count if record.conversation else None
        vector = vectors[count - 1] if vectors else None
        yield Prediction(place, record, question_id, logits.clone(), group, turn, vector=vector)


def one_for_each_state(predictions: Iterable[Prediction]) -> list[Prediction]:
    return list({(id(each.record), each.turn): each for each in predictions}.values())
