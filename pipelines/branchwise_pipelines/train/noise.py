"""The noise that a Gaussian policy adds to the logits.

Shapes: G draws, Q questions, K outcomes.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

# Enough for a stepped reward on a small menu, and for the draws' common length to vary little.
MIN_DRAWS = 64


def count_draws(num_outcomes: int) -> int:
    """Returns a number of draws that spans every direction of the logits."""
    return max(MIN_DRAWS, num_outcomes + 1)


@dataclass(frozen=True)
class Noise:
    """Draws for questions that have the same number of outcomes.

    Each draw alone is exactly standard normal, so REINFORCE is unbiased. A question's draws sum to zero, so
    their mean reward is a baseline that adds no bias either. With more draws than outcomes, the outcomes'
    columns are also orthogonal and equally long, so no outcome's effect on the reward leaks into another's
    gradient. Independent draws would need to be many times as many.
    """

    shared_GK: Tensor
    factors_QK: Tensor
    """Each question's own signs and length, which cost far less than a basis of its own."""

    @classmethod
    def draw(cls, rng: np.random.Generator, num_draws: int, num_questions: int, num_outcomes: int) -> Self:
        shared_GK = torch.from_numpy(rng.standard_normal((num_draws, num_outcomes)))
        shared_GK = shared_GK - shared_GK.mean(0)
        factors_QK = rng.choice([-1.0, 1.0], (num_questions, num_outcomes))
        if num_draws > num_outcomes:
            # A row is then part of a uniform direction in G - 1 dimensions. A chi length makes it normal.
            shared_GK = torch.linalg.qr(shared_GK).Q
            factors_QK *= np.sqrt(rng.chisquare(num_draws - 1, (num_questions, 1)))
        shared_GK = shared_GK * (num_draws / (num_draws - 1)) ** 0.5  # what centring took away
        return cls(shared_GK.float().contiguous(), torch.from_numpy(factors_QK).float())

    def select(self, questions: list[int], device: torch.device) -> Tensor:
        """Returns those questions' draws (G, Q, K)."""
        return self.shared_GK.to(device)[:, None] * self.factors_QK[questions].to(device)
