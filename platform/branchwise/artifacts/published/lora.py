"""A published PEFT adapter, reduced to the plain LoRA that the engine can merge and share."""

import math
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from branchwise.artifacts.published.repository import Repository
from branchwise.errors import InputError, first_line

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_PEFT_PREFIX = "base_model.model."
# Whatever wraps the decoder comes before "layers".
_MATRIX = re.compile(r"(?P<wrapper>.*\.)?(?P<module>layers\.\d+\.\w+\.\w+)\.(?P<half>lora_[AB])\.weight")
_TRAINED_ROWS = "embed_tokens.token_adapter.trainable_tokens_delta"
_EMBEDDINGS = re.compile(r".*embed_tokens(\.token_adapter\.base_layer)?\.weight")
# Each would change the arithmetic.
_UNSUPPORTED = (
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "target_parameters", "use_qalora"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class PeftSettings(BaseModel):
    """What is read of adapter_config.json."""

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    r: int = Field(gt=0)
    lora_alpha: float
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    base_model_name_or_path: str | None = None
    revision: str | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None


@dataclass(frozen=True)
class Lora:
    """An adapter's matrices, by the names that our checkpoints use, and the embeddings that came with it."""

    settings: PeftSettings
    matrices: dict[str, "Tensor"]
    trained_rows: dict[int, "Tensor"]
    """By token. They replace the backbone's."""
    embeddings: "Tensor | None"
    """All of them, which PEFT saves if the vocabulary has grown."""
    wrapper: str
    """What came before `layers` in the names of the publisher's modules."""

    @classmethod
    def read(cls, repository: Repository, subfolder: str = "") -> Self:
        settings = repository.settings(str(PurePosixPath(subfolder, CONFIG)), PeftSettings)
        for key in _UNSUPPORTED:
            if getattr(settings, key, None):
                raise InputError(f"its adapter has `{key}`, and only a plain LoRA is served.")
        if str(settings.init_lora_weights).startswith(_CHANGE_THE_BASE):
            raise InputError(f"its adapter began by {settings.init_lora_weights}, and needs a changed base.")
        matrices = {}
        trained_rows = {}
        embeddings = None
        wrapper = ""
        for name, tensor in repository.tensors(str(PurePosixPath(subfolder, WEIGHTS))):
            if match := _MATRIX.fullmatch(name):
                matrices[f"{_PEFT_PREFIX}{match['module']}.{match['half']}.weight"] = tensor
                wrapper = (match["wrapper"] or "").removeprefix(_PEFT_PREFIX)
            elif name.endswith(_TRAINED_ROWS):
                indices: Any = settings.trainable_token_indices or []
                tokens = next(iter(indices.values())) if isinstance(indices, dict) else indices
                if len(tokens) != len(tensor):
                    raise InputError(f"its adapter has {len(tensor)} embeddings for {len(tokens)} tokens.")
                trained_rows = dict(zip(tokens, tensor, strict=True))
            elif _EMBEDDINGS.fullmatch(name):
                embeddings = tensor
            else:
                raise InputError(
                    f"its adapter holds {name}, and only a LoRA on the decoder's layers is served."
                )
        if not matrices:
            raise InputError("its adapter holds no LoRA.")
        if settings.trainable_token_indices and not trained_rows:
            raise InputError("its adapter lacks the embeddings that `trainable_token_indices` lists.")
        return cls(settings, matrices, trained_rows, embeddings, wrapper)

    def require_whole(self, config: Any) -> None:
        """Refuses an adapter that lacks a matrix which its settings put on a backbone of that config."""
        import torch
        from peft import LoraConfig
        from peft.tuners.tuners_utils import check_target_module_exists
        from transformers import AutoModel

        targets = self.settings.model_dump(
            include={"target_modules", "exclude_modules", "layers_to_transform"}
        )
        if targets["target_modules"] in (None, "all-linear"):  # then every layer has what any has
            targets["target_modules"] = sorted({name.split(".")[-3] for name in self.matrices})
        try:
            wanted = LoraConfig(**targets)
        except ValueError as error:
            raise InputError(f"its {CONFIG} is damaged: {first_line(error)}") from None
        with torch.device("meta"):
            decoder = AutoModel.from_config(config)
        for name, module in decoder.named_modules():
            if isinstance(module, torch.nn.Linear) and check_target_module_exists(
                wanted, self.wrapper + name
            ):
                for half in ("lora_A", "lora_B"):
                    if f"{_PEFT_PREFIX}{name}.{half}.weight" not in self.matrices:
                        raise InputError(f"its adapter lacks {name}.{half}, which its {CONFIG} calls for.")

    def write(self, folder: Path) -> None:
        from peft import LoraConfig
        from safetensors.torch import save_file

        rank = self.settings.r
        alpha = self.settings.lora_alpha * (math.sqrt(rank) if self.settings.use_rslora else 1)
        modules = {name.removeprefix(_PEFT_PREFIX).rsplit(".", 2)[0] for name in self.matrices}
        LoraConfig(r=rank, lora_alpha=alpha, target_modules=sorted(modules)).save_pretrained(str(folder))
        save_file(self.matrices, folder / WEIGHTS)
