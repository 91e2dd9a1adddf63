"""What is known about some examples' questions, as tensors.

Shapes: Q questions, K the most outcomes, F the questions that have only feedback.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise.objectives import cross_entropy, outcome_cross_entropy
from branchwise_pipelines.train.batches import Example


@dataclass(frozen=True)
class Labels:
    targets_QK: Tensor
    """All zeros where there is only feedback."""
    weights_Q: Tensor
    ordinal_Q: Tensor
    logged_F: Tensor
    """Positions among the Q."""
    actions_F: Tensor
    outcomes_F: Tensor
    propensities_F: Tensor

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device | None = None) -> Self:
        asked = [question for example in examples for question in example.asked]
        logged = {n: q.feedback for n, q in enumerate(asked) if q.feedback and not q.is_labelled}
        tensors = (
            pad_sequence([torch.tensor(question.distribution()) for question in asked], batch_first=True),
            torch.tensor([example.record.weight for example in examples for _ in example.asked]),
            torch.tensor([question.type == "score" for question in asked]),
            torch.tensor(list(logged), dtype=torch.long),
            torch.tensor([asked[number].action() for number in logged], dtype=torch.long),
            torch.tensor([feedback.outcome for feedback in logged.values()]),
            torch.tensor([feedback.propensity for feedback in logged.values()]),
        )
        return cls(*(tensor.to(device) for tensor in tensors))

    def on_feedback(self, values_Q: Tensor, values_F: Tensor) -> Tensor:
        """`values_Q`, but for the questions that have only feedback."""
        return values_Q.index_put((self.logged_F,), values_F)

    def cross_entropy(self, logits_QK: Tensor) -> Tensor:
        partial_F = outcome_cross_entropy(logits_QK[self.logged_F], self.actions_F, self.outcomes_F)
        return self.on_feedback(cross_entropy(logits_QK, self.targets_QK), partial_F)
