"""A model that can be trained: a pretrained backbone, an optional LoRA, and a head.

Shapes: Q questions, K the most outcomes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from branchwise.model.compute import Compute
from branchwise.model.head import Head
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer


class Network(nn.Module, ABC):
    """A backbone and a head, which turn a batch of rendered requests into logits."""

    # Saved training states are keyed by these two names.
    backbone: Any
    head: Head

    spec: ModelSpec
    tokenizer: SafeTokenizer
    renderer: Renderer
    compute: Compute
    """Where it is meant to run. Its weights are on the CPU until a trainer or an engine moves them."""
    lora_targets: ClassVar[Sequence[str]]

    @abstractmethod
    def use_spec(self, spec: ModelSpec) -> None:
        """Keeps the weights, and takes other limits, order of options or known questions."""

    @abstractmethod
    def features(self, batch: Sequence[Rendered]) -> Tensor:
        """Returns the backbone's final states that the head reads, one in each row."""

    @abstractmethod
    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        """Returns the runs of rows in `features`, in order. A frozen backbone never changes a key's rows."""

    @abstractmethod
    def logits_from(self, features: Tensor, batch: Sequence[Rendered]) -> Tensor:
        """Returns fp32 logits (Q, K), which are -inf past each question's outcomes."""

    def forward(self, batch: Sequence[Rendered]) -> Tensor:
        return self.logits_from(self.features(batch), batch)

    @abstractmethod
    def reference_logits(self, batch: Sequence[Rendered]) -> list[Tensor]:
        """Returns each question's logits by the plainest route, which every faster one must equal."""

    @abstractmethod
    def full_weights(self) -> dict[str, Tensor]:
        """Returns the backbone's weights with no adapter, by the names that transformers loads."""

    @abstractmethod
    def save_config(self, folder: Path) -> None:
        """Writes the config that goes with `full_weights`."""

    def add_lora(self, rank: int, alpha: float) -> None:
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(self.lora_targets))
        self.backbone = get_peft_model(self.backbone, config)

    def adapter(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.backbone.named_parameters() if "lora_" in name]

    def recompute_activations(self) -> None:
        """Turns on gradient checkpointing, layer by layer. transformers renamed its switch."""
        new_name = getattr(self.backbone, "activation_checkpointing_enable", None)
        enable = new_name or self.backbone.gradient_checkpointing_enable
        enable({"use_reentrant": False})
