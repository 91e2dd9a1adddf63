"""The trainable `pair` model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from branchwise.model.compute import Compute
from branchwise.model.encoder.architectures import ARCHITECTURES, is_classifier
from branchwise.model.encoder.attention import SequencePack
from branchwise.model.encoder.layers import LayerStack
from branchwise.model.encoder.network import SequenceNetwork
from branchwise.model.encoder.pair.head import PairHead
from branchwise.model.encoder.sequences import ScoredSequence, distinct_by_length
from branchwise.model.network import load_pretrained
from branchwise.model.rendering import Rendered, Renderer


class PairNetwork(SequenceNetwork[ScoredSequence]):
    """Its features are one pooled state for each sequence."""

    head: PairHead

    def __init__(self, renderer: Renderer, weights: Path, compute: Compute) -> None:
        super().__init__(renderer, weights, compute)
        self.eval()

    def _load(self, weights: Path, config: Any, compute: Compute) -> Any:
        """Takes the classifier apart. A fully tuned backbone has no head, which its checkpoint then gives."""
        steps = ARCHITECTURES[config.model_type].classifier
        heads = [f"{step}.{name}" for step in steps for name in ("weight", "bias")]
        classifier = load_pretrained(
            transformers.AutoModelForSequenceClassification,
            weights,
            may_lack=() if is_classifier(config) else heads,
            config=config,
            dtype=compute.dtype,
        )
        self.head = PairHead(classifier, self.renderer.template.pair)
        backbone = classifier.base_model
        backbone.config.architectures = [type(backbone).__name__]
        if getattr(backbone, "pooler", None):
            backbone.pooler = None
        return backbone

    @property
    def separator(self) -> int | None:
        template = self.renderer.template
        return template.delimiter_token if template.pair.has_second_type else None

    def pool(self, stack: LayerStack, pack: SequencePack) -> Tensor:
        if self.renderer.template.pooling == "cls":
            return stack(pack, torch.as_tensor(pack.starts, device=self.device))
        states_TE = stack(pack).float()
        sums_SE = states_TE.new_zeros(len(pack.starts), states_TE.shape[1])
        return sums_SE.index_add(0, pack.owners_T, states_TE) / pack.owners_T.bincount()[:, None]

    def score(self, stack: LayerStack, sequences: Sequence[ScoredSequence]) -> Tensor:
        pack = stack.pack([sequence.tokens for sequence in sequences], self.device)
        return self.head(self.pool(stack, pack), sequences)

    def features(self, batch: Sequence[Rendered]) -> Tensor:
        return self.pool(self.stack(), self._pack(distinct_by_length(batch)))

    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        return {sequence.key: 1 for sequence in distinct_by_length(batch)}

    def _read_features(self, features: Tensor, sequences: Sequence[ScoredSequence]) -> Tensor:
        return self.head(features, sequences)

    def _reference(self, sequence: ScoredSequence) -> Tensor:
        tokens = torch.tensor([sequence.tokens], device=self.device)
        types = {}
        if self.separator is not None:
            first_end = sequence.tokens.index(self.separator)
            types["token_type_ids"] = (torch.arange(tokens.shape[1]) > first_end)[None].to(tokens)
        states = self.backbone(input_ids=tokens, **types).last_hidden_state
        pooled = states[:, 0] if self.renderer.template.pooling == "cls" else states.mean(1)
        return self.head(pooled, [sequence])
