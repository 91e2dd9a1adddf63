"""A pair scorer's pretrained head.

Shapes: S sequences, E model width, P logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from branchwise.model.encoder.architectures import ARCHITECTURES
from branchwise.model.encoder.sequences import ScoredSequence
from branchwise.model.network import Head
from branchwise.model.spec import PairSettings

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class PairHead(Head):
    """The stock classifier's own layers, from a sequence's pooled state to its logits."""

    def __init__(self, classifier: Any, settings: PairSettings) -> None:
        super().__init__()
        steps = ARCHITECTURES[classifier.config.model_type].classifier
        layers = (
            _ACTIVATIONS[step]() if step in _ACTIVATIONS else classifier.get_submodule(step) for step in steps
        )
        self.layers = nn.Sequential(*layers).float().requires_grad_(True)
        self._settings = settings

    def forward(self, pooled_SE: Tensor, sequences: Sequence[ScoredSequence]) -> Tensor:
        """Returns the sequences' fp32 logits, end to end (P)."""
        labels = self.layers(pooled_SE.to(next(self.parameters()).dtype)).float()
        yes_S = labels[:, self._settings.yes_label]
        no_label = self._settings.no_label
        no_S = torch.zeros_like(yes_S) if no_label is None else labels[:, no_label]
        is_read = [(sequence.num_logits == 2, True) for sequence in sequences]
        return torch.stack([no_S, yes_S], 1)[torch.tensor(is_read, device=labels.device)]
