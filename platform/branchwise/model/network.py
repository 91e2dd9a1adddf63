"""A model that can be trained: a pretrained backbone, an optional LoRA, and a head.

Shapes: Q questions, K the most outcomes.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from branchwise.model.compute import Compute
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.spec import ModelSpec, shorten


def read_config(weights: Path, layers: int | None) -> Any:
    """Returns the config of the backbone's first layers, so that no others are loaded."""
    config = transformers.AutoConfig.from_pretrained(
        str(weights), local_files_only=True, trust_remote_code=False
    )
    return shorten(config, layers)


def load_pretrained(auto_class: Any, weights: Path, may_lack: Collection[str], **options: Any) -> Any:
    """Keeps transformers from listing unused weights, and from changing the new weights that follow."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng([]):
            stock, report = auto_class.from_pretrained(
                str(weights),
                local_files_only=True,
                use_safetensors=True,
                # Or, with the weights on a GPU, transformers downloads code chosen for inference only.
                use_kernels=False,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := set(report["missing_keys"]).difference(may_lack):
        raise ValueError(f"its weights lack {min(missing)}.")
    return stock


class Head(nn.Module):
    """What turns a backbone's final states into logits. Every checkpoint holds its learned weights."""

    def learned(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    def stored(self) -> Mapping[str, Tensor]:
        """Returns what a checkpoint holds of it, which `load_learned` takes."""
        return self.learned()

    def load_learned(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict(weights)


class Network(nn.Module, ABC):
    """A backbone and a head, which turn a batch of rendered requests into logits."""

    # Saved training states are keyed by these two names.
    backbone: Any
    head: Head

    lora_targets: Sequence[str]
    _layers_path: str
    """Where the stock model keeps its layers."""

    def __init__(self, renderer: Renderer, compute: Compute) -> None:
        super().__init__()
        self.renderer = renderer
        self.spec = renderer.spec
        self.tokenizer = renderer.tokenizer
        self.compute = compute
        """Where it is meant to run. Its weights are on the CPU until a trainer or an engine moves them."""
        # Not a parameter's, which ZeRO-3 may have moved to the host.
        self.register_buffer("_on_device", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_on_device").device

    def use_spec(self, spec: ModelSpec) -> None:
        """Keeps the weights, and takes other limits, order of options, known questions or fewer layers."""
        self.spec = spec
        self.renderer = self.renderer.with_spec(spec)
        layers = self._stock().get_submodule(self._layers_path)
        if spec.layers and spec.layers < len(layers):
            del layers[spec.layers :]
            shorten(self.backbone.config, spec.layers)

    def _stock(self) -> Any:
        return self.backbone.get_base_model() if hasattr(self.backbone, "peft_config") else self.backbone

    @abstractmethod
    def features(self, batch: Sequence[Rendered]) -> Tensor:
        """Returns the backbone's final states that the head reads, one in each row."""

    @abstractmethod
    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        """Returns the runs of rows in `features`, in order. A frozen backbone never changes a key's rows."""

    @abstractmethod
    def apply_head(self, features: Tensor, batch: Sequence[Rendered]) -> Tensor:
        """Returns fp32 logits (Q, K), which are -inf past each question's outcomes."""

    def forward(self, batch: Sequence[Rendered]) -> Tensor:
        return self.apply_head(self.features(batch), batch)

    @abstractmethod
    def reference_logits(self, batch: Sequence[Rendered]) -> list[Tensor]:
        """Returns each question's logits by the plainest route, which every faster one must equal."""

    def full_weights(self) -> dict[str, Tensor]:
        """Returns the backbone's weights with no adapter, by the names that transformers loads."""
        named = self._stock().named_parameters()
        return {name.replace(".base_layer", ""): weight for name, weight in named if "lora_" not in name}

    def save_config(self, folder: Path) -> None:
        """Writes the config that goes with `full_weights`."""
        self._stock().config.save_pretrained(folder)

    def detach_from_files(self) -> None:
        """Copies the weights that map a file, and so would change with it."""
        for tensor in (*self.parameters(), *self.buffers()):
            if not tensor.untyped_storage().resizable():  # torch did not allocate it
                tensor.data = tensor.data.clone()

    def add_lora(self, rank: int, alpha: float) -> None:
        from peft import LoraConfig, get_peft_model  # it takes a second to import

        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(self.lora_targets))
        self.backbone = get_peft_model(self.backbone, config)

    def adapter(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.backbone.named_parameters() if "lora_" in name]

    def recompute_activations(self) -> None:
        """Turns on gradient checkpointing, layer by layer. transformers renamed its switch."""
        new_name = getattr(self.backbone, "activation_checkpointing_enable", None)
        enable = new_name or self.backbone.gradient_checkpointing_enable
        enable({"use_reentrant": False})
