"""Saving and loading checkpoints: safetensors and JSON, never a pickle."""

from collections.abc import Iterable
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from branchwise.errors import InputError
from branchwise.model.files import (
    ADAPTER,
    BACKBONE,
    HEAD,
    TOKENIZER,
    TRAINED_STATES,
    damaged,
    load_encoder,
    match_modes,
    require_weights,
)
from branchwise.model.manifest import Manifest
from branchwise.model.network import DecisionModel
from branchwise.model.spec import Backbone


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
    match_modes(folder)


def tuned_backbone(folder: Path) -> Backbone | None:
    return Backbone(name=str(folder / BACKBONE)) if Manifest.read(folder).has_full_weights else None


def load(folder: Path, dtype: torch.dtype = torch.float32) -> DecisionModel:
    manifest = require_weights(folder)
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
        raise damaged(folder, str(error)) from None
    return model.eval()


def trained_states(folder: Path) -> set[int]:
    """The hashes of every state that this checkpoint or an ancestor trained on."""
    try:
        return set(load_file(folder / TRAINED_STATES)["hashes"].tolist())
    except (SafetensorError, OSError) as error:
        raise damaged(folder, f"{TRAINED_STATES}: {error}") from None
