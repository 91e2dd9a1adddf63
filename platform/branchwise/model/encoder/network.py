"""What the networks of every layout share: a stock encoder, apart from any head."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import torch
import transformers
from torch import Tensor, nn

from branchwise.model.compute import Compute
from branchwise.model.encoder.architectures import ARCHITECTURES
from branchwise.model.encoder.attention import SequencePack
from branchwise.model.encoder.layers import LayerStack
from branchwise.model.encoder.sequences import (
    RenderedSequences,
    ScoredSequence,
    distinct_by_length,
    list_sequences,
)
from branchwise.model.network import Network, load_pretrained, read_config
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.tokenizer import Tokens

Scored = TypeVar("Scored", bound=ScoredSequence)


class EncoderNetwork(Network):
    """A stock transformers encoder, whose modules compute many sequences at once with no padding."""

    def __init__(self, renderer: Renderer, weights: Path, compute: Compute) -> None:
        super().__init__(renderer, compute)
        config = read_config(weights, self.spec.layers)
        self.backbone = self._load(weights, config, compute).requires_grad_(False)
        for module in self.backbone.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        self._layers_path = ARCHITECTURES[config.model_type].layers
        linears = (name for name, module in self.backbone.named_modules() if isinstance(module, nn.Linear))
        self.lora_targets = sorted({name.rpartition(".")[2] for name in linears})
        self._recomputes = False
        self._fused: LayerStack | None = None

    def _load(self, weights: Path, config: Any, compute: Compute) -> Any:
        options = {"add_pooling_layer": False} if ARCHITECTURES[config.model_type].has_pooler else {}
        return load_pretrained(
            transformers.AutoModel, weights, may_lack=(), config=config, dtype=compute.dtype, **options
        )

    def stack(self) -> LayerStack:
        return self._fused or LayerStack(self._stock(), self._recomputes, self.taps, self.separator)

    @property
    def separator(self) -> int | None:
        """The token after which a sequence has the second token type, if it ever has."""
        return None

    @property
    def taps(self) -> Sequence[int]:
        """The earlier layers that its head reads."""
        return ()

    def freeze(self) -> None:
        """Moves it to its device and rebuilds it for speed. It can then be neither trained nor saved."""
        # In bf16, rounding would erase a small update.
        if self.adapter() and self.compute.is_fp32:
            self.backbone = self.backbone.merge_and_unload()
        self.to(self.compute.device).requires_grad_(False).eval()
        self._fused = self.stack()
        self._fused.fuse(self.compute)

    def stock_states(self, sequence: Tokens, taps: Sequence[int] = ()) -> Tensor:
        """Returns each token's tapped states and then its final one, by transformers' own forward pass."""
        tokens = torch.tensor([sequence], device=self.device)
        output = self.backbone(input_ids=tokens, output_hidden_states=bool(taps))
        return torch.stack([*(output.hidden_states[tap] for tap in taps), output.last_hidden_state], 2)[0]

    def recompute_activations(self) -> None:
        self._recomputes = True


class SequenceNetwork(EncoderNetwork, Generic[Scored]):
    """A network that scores whole sequences, each of which holds the state."""

    @abstractmethod
    def score(self, stack: LayerStack, sequences: Sequence[Scored]) -> Tensor:
        """Returns the sequences' logits, end to end."""

    @abstractmethod
    def _read_features(self, features: Tensor, sequences: Sequence[Scored]) -> Tensor: ...

    @abstractmethod
    def _reference(self, sequence: Scored) -> Tensor: ...

    def _pack(self, sequences: Sequence[Scored]) -> SequencePack:
        return SequencePack([sequence.tokens for sequence in sequences], self.device)

    def apply_head(self, features: Tensor, batch: Sequence[Rendered]) -> Tensor:
        distinct = distinct_by_length(batch)
        logits = join_logits(split_logits(self._read_features(features, distinct), distinct), batch)
        return padded(logits, [count for request in batch for count in request.outcome_counts])

    def reference_logits(self, batch: Sequence[Rendered]) -> list[Tensor]:
        questions = (
            each for request in cast(Sequence[RenderedSequences], batch) for each in request.questions
        )
        return [
            torch.cat([self._reference(cast(Scored, each)) for each in question]) for question in questions
        ]


def split_logits(logits: Tensor, sequences: Sequence[ScoredSequence]) -> dict[bytes, Tensor]:
    """Returns each sequence's logits by its key."""
    rows = logits.split([sequence.num_logits for sequence in sequences])
    return {sequence.key: row for sequence, row in zip(sequences, rows, strict=True)}


def join_logits(by_key: Mapping[bytes, Tensor], requests: Sequence[Rendered]) -> Tensor:
    """Returns the logits of all the requests' questions, end to end."""
    return torch.cat([by_key[sequence.key] for sequence in list_sequences(requests)])


def padded(rows: Tensor, counts: Sequence[int]) -> Tensor:
    """Lays each question's logits, which are end to end in `rows`, in a row of its own, filled with -inf."""
    real_QK = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    slots = real_QK.flatten().nonzero()[:, 0].to(rows.device)
    return rows.new_full((real_QK.numel(),), -torch.inf).index_put((slots,), rows).view(real_QK.shape)
