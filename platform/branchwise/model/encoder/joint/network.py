"""The trainable `joint` model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from branchwise.model.compute import Compute
from branchwise.model.encoder.attention import SequencePack
from branchwise.model.encoder.joint.head import NUM_LAYERS, JointHead
from branchwise.model.encoder.joint.render import JointSequence, distinct_by_length, list_sequences
from branchwise.model.encoder.network import EncoderNetwork, padded
from branchwise.model.rendering import Rendered, Renderer


class JointNetwork(EncoderNetwork):
    """Its features are every token's final state, since the head attends to them all."""

    head: JointHead

    def __init__(self, renderer: Renderer, weights: Path, compute: Compute) -> None:
        super().__init__(renderer, weights, compute)
        layers = renderer.template.laya_head_layers
        self.head = JointHead(self.backbone.config.hidden_size, NUM_LAYERS if layers is None else layers)
        self.eval()

    def _pack(self, sequences: Sequence[JointSequence]) -> SequencePack:
        return SequencePack([sequence.tokens for sequence in sequences], self.device)

    def features(self, batch: Sequence[Rendered]) -> Tensor:
        return self.stack()(self._pack(distinct_by_length(batch)))

    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        return {sequence.key: len(sequence.tokens) for sequence in distinct_by_length(batch)}

    def apply_head(self, features: Tensor, batch: Sequence[Rendered]) -> Tensor:
        distinct = distinct_by_length(batch)
        logits = self.head(features, self._pack(distinct), distinct)
        rows = logits.split([len(sequence.question.markers) for sequence in distinct])
        by_key = {sequence.key: row for sequence, row in zip(distinct, rows, strict=True)}
        asked = [by_key[sequence.key] for sequence in list_sequences(batch)]
        return padded(torch.cat(asked), list(map(len, asked)))

    def reference_logits(self, batch: Sequence[Rendered]) -> list[Tensor]:
        return [
            self.head(self.stock_states(sequence.tokens)[:, 0], self._pack([sequence]), [sequence])
            for sequence in list_sequences(batch)
        ]
