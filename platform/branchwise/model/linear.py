"""Networks whose logits are linear in what they read of a state, so that a head can be fitted exactly.

Shapes: N states, K outcomes, F hashed features, E model width, D = E times the layers that are read.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.network import Network
from branchwise.model.rendering import Rendered


class ReadStates(NamedTuple):
    """All that a linear network reads of some states."""

    vectors_ND: Tensor
    """A unit vector from each layer that is read, side by side. The last layer's is last."""
    texts: Sequence[str]
    columns: Sequence[Mapping[str, float]]

    def select(self, rows: list[int]) -> "ReadStates":
        texts, columns = [self.texts[row] for row in rows], [self.columns[row] for row in rows]
        return ReadStates(self.vectors_ND[rows], texts, columns)


class LinearChange(NamedTuple):
    """New logits for one question: a multiple of its present ones, plus a linear function of the state."""

    scale: float
    bias_K: Tensor
    vectors_DK: Tensor
    """Weights for the last columns of the states' vectors, which may be none."""
    hashes_F: Tensor
    weights_FK: Tensor
    level: float = 0.0
    """What the logits gain on those of options that training never saw. The rest is centred."""

    @classmethod
    def of_bias(cls, bias_K: Tensor, scale: float = 0.0) -> Self:
        empty = torch.zeros(0, len(bias_K))
        return cls(scale, bias_K, empty, torch.zeros(0, dtype=torch.long), empty)

    @classmethod
    def add_up(cls, terms: Sequence[tuple[float, Self]]) -> Self:
        """Returns the weighted sum, in which a hash may recur."""
        width = max(len(term.vectors_DK) for _, term in terms)
        padded = (
            share * F.pad(term.vectors_DK, (0, 0, width - len(term.vectors_DK), 0)) for share, term in terms
        )
        return cls(
            sum(share * term.scale for share, term in terms),
            torch.stack([share * term.bias_K for share, term in terms]).sum(0),
            torch.stack(list(padded)).sum(0),
            torch.cat([term.hashes_F for _, term in terms]),
            torch.cat([share * term.weights_FK for share, term in terms]),
        )


class LinearNetwork(Network):
    """A network whose logits are linear in a state's vectors and its hashed features."""

    @abstractmethod
    def state_vectors(self, batch: Sequence[Rendered]) -> Tensor:
        """Returns the vectors that each question reads (N, D)."""

    @abstractmethod
    def read_states(self, batch: Sequence[Rendered], vectors_ND: Tensor) -> ReadStates:
        """Joins the batch's `state_vectors` to its texts and columns."""

    @abstractmethod
    def classifier(self, request: Rendered) -> Tensor:
        """Returns the last layer's weights for the request's first question (K, E + 1), the bias last."""

    @abstractmethod
    def blend_logits(self, request: Rendered, states: ReadStates) -> Tensor:
        """Returns what is added to that classifier's logits (N, K)."""

    @abstractmethod
    def weaken_opinion(self, share: float) -> None:
        """Leaves that share of the backbone's own opinion in every logit of a new head."""

    @abstractmethod
    def apply_changes(self, changes: Sequence[tuple[Rendered, Tensor, Tensor, LinearChange]]) -> None:
        """Changes those questions alone. Each comes with its `classifier`, and the one to be scaled."""
