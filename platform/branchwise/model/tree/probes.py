"""Probes: a linear head for one question, on the state of one layer at the place where its answer is read.

The states that a head gets are those of each tapped layer, side by side, and then the final ones.

Shapes: R read positions, E model width, W = E times the layers that are read, Q questions, K outcomes.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise.model.spec import Probe
from branchwise.model.tree.forest import Segment
from branchwise.model.tree.reads import ReadRows
from branchwise.model.tree.render import RenderedQuestion

_PREFIX = "probes."


def read_decisions(
    states_RW: Tensor, width: int, questions: Sequence[RenderedQuestion], segments: Sequence[Segment]
) -> Tensor:
    """Returns (Q, layers, E): each question's normalised states at the last read of its first path."""
    read_rows = ReadRows(segments)
    rows = [read_rows.get_last(question.paths[0], 1)[-1] for question in questions]
    return F.rms_norm(states_RW[rows].float().unflatten(1, (-1, width)), (width,), eps=1e-6)


class Probes:
    """The weights (K, E + 1) of a spec's probes, with the bias last.

    They are no parameters, so no optimizer moves them and DeepSpeed does not round them.
    """

    def __init__(self, settings: Sequence[Probe] = (), weights: Sequence[Tensor] = ()) -> None:
        self.settings = settings
        self.weights = weights
        self.taps = tuple(sorted({probe.layer for probe in settings}))

    def stored(self) -> dict[str, Tensor]:
        return {f"{_PREFIX}{number}": weights for number, weights in enumerate(self.weights)}

    def take_stored(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Loads its own weights, and returns the others."""
        names = [f"{_PREFIX}{number}" for number in range(len(self.settings))]
        if missing := [name for name in names if name not in stored]:
            raise ValueError(f"its head lacks {missing[0]}")
        self.weights = [stored[name] for name in names]
        return {name: weights for name, weights in stored.items() if name not in names}

    def apply(self, own_QK: Tensor, states_QLE: Tensor, questions: Sequence[RenderedQuestion]) -> Tensor:
        """Returns the logits, in which a question with no probe keeps the model's own."""
        rows = list(own_QK)
        for row, question in enumerate(questions):
            logits_K = rows[row][: question.num_outcomes]
            if use := question.probe:
                probe, weights = self.settings[use.number], self.weights[use.number].to(own_QK.device)
                state_E = states_QLE[row, self.taps.index(probe.layer)]
                logits_K = probe.own_weight * logits_K + F.linear(state_E, weights[:, :-1], weights[:, -1])
                logits_K = logits_K[use.columns]
            rows[row] = logits_K
        return pad_sequence(rows, batch_first=True, padding_value=-torch.inf)
