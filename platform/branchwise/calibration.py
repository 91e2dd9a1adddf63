"""Temperature scaling: one number that makes probabilities honest and never changes the winner."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

LOWEST_TEMPERATURE = 0.25
HIGHEST_TEMPERATURE = 8.0


def probabilities(logits: Tensor, temperature: float) -> Tensor:
    return (logits.double() / temperature).softmax(-1)


def fit_temperature(logits: Sequence[Tensor], targets: Sequence[Tensor]) -> float:
    """Minimises the mean negative log-likelihood within the bounds.

    That loss is convex in 1/T, so bisecting on the sign of its slope finds the minimum.
    """
    logits_QK = pad_sequence(list(logits), batch_first=True, padding_value=-torch.inf).double()
    targets_QK = pad_sequence(list(targets), batch_first=True).double()
    finite_QK = logits_QK.masked_fill(logits_QK.isneginf(), 0.0)
    low, high = LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE
    temperature = 1.0
    for _ in range(40):
        overconfidence = ((probabilities(logits_QK, temperature) - targets_QK) * finite_QK).sum()
        if overconfidence == 0:
            break
        low, high = (temperature, high) if overconfidence > 0 else (low, temperature)
        temperature = (low * high) ** 0.5
    return temperature
