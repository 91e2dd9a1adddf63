"""The `joint` head: the question's type is added to every token, two layers follow, and markers are scored.

Shapes: T tokens, P options, E model width.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from branchwise.contract.requests import TYPES
from branchwise.model.encoder.attention import SequencePack
from branchwise.model.encoder.joint.render import JointSequence
from branchwise.model.encoder.layers import EncoderLayer
from branchwise.model.kernels import Kernels
from branchwise.model.network import Head

NUM_LAYERS = 2
HEAD_WIDTH = 64


class _Weights(nn.Module):
    """One pre-norm layer's modules. It starts as the identity, which keeps the backbone's states."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        for parameter in (*self.output.parameters(), *self.down.parameters()):
            nn.init.zeros_(parameter)

    def as_layer(self) -> EncoderLayer:
        width = self.output.in_features
        heads = max(1, width // HEAD_WIDTH)
        return EncoderLayer(
            1 if width % heads else heads,
            [self.query_key_value],
            self.output,
            self.attention_norm,
            self.up,
            F.relu,
            self.down,
            self.feed_forward_norm,
            is_pre_norm=True,
        )


class JointHead(Head):
    """Turns the backbone's final states into a logit at each marker. Untrained, every logit is 0."""

    def __init__(self, width: int, num_layers: int) -> None:
        super().__init__()
        self.types = nn.Embedding.from_pretrained(torch.zeros(len(TYPES), width), freeze=False)
        layers = [_Weights(width) for _ in range(num_layers)]
        self.layers = nn.ModuleList(layers)
        last = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(last.weight)
        self.scorer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), last)
        self._layers = [weights.as_layer() for weights in layers]

    def fuse(self) -> None:
        """Prepacks its layers, which stay in fp32 whatever the backbone's precision."""
        self._layers = [layer.fused(Kernels()) for layer in self._layers]
        del self.layers[:]

    def forward(self, states_TE: Tensor, pack: SequencePack, sequences: Sequence[JointSequence]) -> Tensor:
        """Returns the sequences' fp32 logits, end to end (P). The last layer is finished only at markers."""
        device = states_TE.device
        types = torch.tensor([sequence.question.type_number for sequence in sequences], device=device)
        starts = zip(pack.starts.tolist(), sequences, strict=True)
        markers = [start + marker for start, sequence in starts for marker in sequence.question.markers]
        added_TE = self.types(types[pack.owners_T])
        states_TE = states_TE.to(added_TE.dtype) + added_TE
        markers_P = torch.tensor(markers, device=device)
        for layer in self._layers[:-1]:
            states_TE = layer(states_TE, pack.attend)
        read_PE = (
            self._layers[-1](states_TE, pack.attend, markers_P) if self._layers else states_TE[markers_P]
        )
        return self.scorer(read_PE)[:, 0].float()
