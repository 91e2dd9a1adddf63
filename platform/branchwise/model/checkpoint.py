"""Saving and loading checkpoints: safetensors and JSON, never a pickle."""

from collections.abc import Iterable
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from branchwise.errors import InputError
from branchwise.model import full_weights
from branchwise.model.manifest import Manifest
from branchwise.model.network import DecisionModel
from branchwise.model.spec import Backbone
from branchwise.model.tokens import TextEncoder

ADAPTER = "adapter"
BACKBONE = "backbone"
HEAD = "head.safetensors"
TOKENIZER = "tokenizer.json"
TRAINED_STATES = "trained_states.safetensors"


def save(model: DecisionModel, manifest: Manifest, state_hashes: Iterable[int], folder: Path) -> None:
    """All but full weights, which `full_weights.write` streams."""
    folder.mkdir(parents=True, exist_ok=True)
    if manifest.has_adapter:
        model.backbone.save_pretrained(str(folder / ADAPTER), save_embedding_layers=False)
        (folder / ADAPTER / "README.md").unlink(missing_ok=True)  # peft's blank model card
    save_file(
        {name: value.detach().cpu().clone() for name, value in model.head.learned().items()}, folder / HEAD
    )
    save_file({"hashes": torch.tensor(sorted(set(state_hashes)), dtype=torch.int64)}, folder / TRAINED_STATES)
    model.encoder.backend.save(str(folder / TOKENIZER), pretty=False)
    manifest.write(folder)


def load_encoder(folder: Path) -> TextEncoder:
    try:
        return TextEncoder(Tokenizer.from_file(str(folder / TOKENIZER)))
    except Exception as error:  # tokenizers raises nothing narrower
        raise _damaged(folder, f"{TOKENIZER}: {error}") from None


def tuned_backbone(folder: Path) -> Backbone | None:
    return Backbone(name=str(folder / BACKBONE)) if Manifest.read(folder).has_full_weights else None


def load(folder: Path, dtype: torch.dtype = torch.float32) -> DecisionModel:
    manifest, needed = Manifest.read(folder), [HEAD, TOKENIZER]
    if manifest.has_adapter:
        needed += [f"{ADAPTER}/adapter_config.json", f"{ADAPTER}/adapter_model.safetensors"]
    if manifest.has_full_weights:
        needed += [f"{BACKBONE}/config.json", f"{BACKBONE}/{full_weights.INDEX}"]
    for name in needed:
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
    try:
        model = DecisionModel(manifest.spec, load_encoder(folder), dtype, tuned_backbone(folder))
        model.head.load_state_dict(
            {**load_file(folder / HEAD), "vocabulary.weight": model.head.vocabulary.weight}
        )
        if manifest.has_adapter:
            model.backbone = PeftModel.from_pretrained(
                model.backbone, str(folder / ADAPTER), strict_adapter_check="error", torch_device="cpu"
            )
    except InputError:
        raise
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise _damaged(folder, str(error)) from None
    return model.eval()


def trained_states(folder: Path) -> set[int]:
    """The hashes of every state that this checkpoint or an ancestor trained on."""
    try:
        return set(load_file(folder / TRAINED_STATES)["hashes"].tolist())
    except (SafetensorError, OSError) as error:
        raise _damaged(folder, f"{TRAINED_STATES}: {error}") from None


def _damaged(folder: Path, reason: str) -> InputError:
    return InputError(f"The checkpoint {folder} is damaged ({reason}). Copy it again from its source.")
