"""What the networks of both layouts share: a stock encoder, with no task head of its own."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from branchwise.model.compute import Compute
from branchwise.model.encoder.architectures import ARCHITECTURES
from branchwise.model.encoder.layers import LayerStack
from branchwise.model.network import Network, load_pretrained, read_config
from branchwise.model.rendering import Renderer
from branchwise.model.tokenizer import Tokens


class EncoderNetwork(Network):
    """A stock transformers encoder, whose modules compute many sequences at once with no padding."""

    def __init__(self, renderer: Renderer, weights: Path, compute: Compute) -> None:
        super().__init__(renderer, compute)
        config = read_config(weights, self.spec.layers)
        architecture = ARCHITECTURES[config.model_type]
        options = {"add_pooling_layer": False} if architecture.has_pooler else {}
        self.backbone = load_pretrained(
            transformers.AutoModel, weights, may_lack=(), config=config, dtype=compute.dtype, **options
        ).requires_grad_(False)
        for module in self.backbone.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        self._layers_path = architecture.layers
        linears = (name for name, module in self.backbone.named_modules() if isinstance(module, nn.Linear))
        self.lora_targets = sorted({name.rpartition(".")[2] for name in linears})
        self._recomputes = False
        self._fused: LayerStack | None = None

    def stack(self) -> LayerStack:
        return self._fused or LayerStack(self._stock(), self._recomputes, self.taps)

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


def padded(rows: Tensor, counts: Sequence[int]) -> Tensor:
    """Lays each question's logits, which are end to end in `rows`, in a row of its own, filled with -inf."""
    real_QK = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    slots = real_QK.flatten().nonzero()[:, 0].to(rows.device)
    return rows.new_full((real_QK.numel(),), -torch.inf).index_put((slots,), rows).view(real_QK.shape)
