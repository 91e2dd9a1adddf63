"""Saving and loading a checkpoint's weights: safetensors and JSON, never a pickle."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_tensors
from safetensors.torch import save_file
from torch import Tensor

from branchwise.artifacts.backbones import load_network
from branchwise.artifacts.checkpoint import ADAPTER, HEAD, INDEX, TOKENIZER, TRAINED_STATES, Checkpoint
from branchwise.errors import InputError
from branchwise.formats.manifest import Manifest
from branchwise.model.compute import Compute
from branchwise.model.network import Network
from branchwise.model.tokenizer import SafeTokenizer

SHARD_BYTES = 2**30


def save(model: Network, manifest: Manifest, state_hashes: Iterable[int], folder: Path) -> None:
    """Writes everything but a fully tuned backbone, which `write_full_weights` streams."""
    folder.mkdir(parents=True, exist_ok=True)
    if manifest.has_adapter:
        model.backbone.save_pretrained(str(folder / ADAPTER), save_embedding_layers=False)
        (folder / ADAPTER / "README.md").unlink(missing_ok=True)  # peft's blank model card
    head = {name: value.detach().cpu().clone() for name, value in model.head.stored().items()}
    save_head(head, model.tokenizer, manifest, state_hashes, folder)


def save_head(
    head: dict[str, Tensor],
    tokenizer: SafeTokenizer,
    manifest: Manifest,
    state_hashes: Iterable[int],
    folder: Path,
) -> None:
    """Writes the files that every checkpoint has."""
    save_file(head, folder / HEAD)
    save_hashes(state_hashes, folder / TRAINED_STATES)
    tokenizer.backend.save(str(folder / TOKENIZER), pretty=False)
    manifest.write(folder)
    Checkpoint(folder).match_modes()


def save_hashes(state_hashes: Iterable[int], file: Path) -> None:
    save_file({"hashes": torch.tensor(sorted(set(state_hashes)), dtype=torch.int64)}, file)


def load(checkpoint: Checkpoint, compute: Compute) -> Network:
    manifest = checkpoint.require_weights()
    try:
        model = load_network(manifest.spec, checkpoint.tokenizer(), compute, checkpoint.tuned_backbone())
        model.head.load_learned(load_tensors((checkpoint.folder / HEAD).read_bytes()))
        if manifest.has_adapter:
            from peft import PeftModel

            model.backbone = PeftModel.from_pretrained(
                model.backbone,
                str(checkpoint.folder / ADAPTER),
                strict_adapter_check="error",
                torch_device="cpu",
            )
    except InputError:
        raise
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise checkpoint.damaged(str(error)) from None
    return model.eval()


def write_full_weights(model: Network, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Writes the backbone as an ordinary transformers folder, a shard at a time."""
    write_shards(weights, folder)
    model.save_config(folder)


def write_shards(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    folder.mkdir(parents=True)
    weight_map: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        file = f"model-{len(set(weight_map.values())) + 1:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, weight in weights:
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            flush()
        shard[name] = weight.detach().to("cpu", copy=True)
    flush()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
