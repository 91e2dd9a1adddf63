"""The trainable `joint` model."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from branchwise.model.compute import Compute
from branchwise.model.encoder.joint.head import NUM_LAYERS, JointHead
from branchwise.model.encoder.joint.render import JointSequence
from branchwise.model.encoder.layers import LayerStack
from branchwise.model.encoder.network import SequenceNetwork
from branchwise.model.encoder.sequences import distinct_by_length
from branchwise.model.rendering import Rendered, Renderer


class JointNetwork(SequenceNetwork[JointSequence]):
    """Its features are every token's final state, since the head attends to them all."""

    head: JointHead

    def __init__(self, renderer: Renderer, weights: Path, compute: Compute) -> None:
        super().__init__(renderer, weights, compute)
        layers = renderer.template.laya_head_layers
        self.head = JointHead(self.backbone.config.hidden_size, NUM_LAYERS if layers is None else layers)
        self.eval()

    def freeze(self) -> None:
        super().freeze()
        self.head.fuse()

    def score(self, stack: LayerStack, sequences: Sequence[JointSequence]) -> Tensor:
        pack = stack.pack([sequence.tokens for sequence in sequences], self.device)
        return self.head(stack(pack), pack, sequences)

    def features(self, batch: Sequence[Rendered]) -> Tensor:
        return self.stack()(self._pack(distinct_by_length(batch)))

    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        return {sequence.key: len(sequence.tokens) for sequence in distinct_by_length(batch)}

    def _read_features(self, features: Tensor, sequences: Sequence[JointSequence]) -> Tensor:
        return self.head(features, self._pack(sequences), sequences)

    def _reference(self, sequence: JointSequence) -> Tensor:
        return self._read_features(self.stock_states(sequence.tokens)[:, 0], [sequence])
