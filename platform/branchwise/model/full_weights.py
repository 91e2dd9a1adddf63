"""A fully tuned backbone, written as an ordinary transformers folder a shard at a time."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from branchwise.model.files import INDEX
from branchwise.model.network import DecisionModel

SHARD_BYTES = 2**30
_OUTPUT_EMBEDDINGS = "lm_head.weight"


def named(model: DecisionModel) -> dict[str, Tensor]:
    """By their names in a causal LM with no adapter."""
    decoder: nn.Module = model.backbone.get_base_model() if model.adapter() else model.backbone
    weights: dict[str, Tensor] = {
        f"model.{name.replace('.base_layer', '')}": parameter
        for name, parameter in decoder.named_parameters()
        if "lora_" not in name
    }
    if not any(parameter is model.head.vocabulary.weight for parameter in weights.values()):
        weights[_OUTPUT_EMBEDDINGS] = model.head.vocabulary.weight
    return weights


def write(model: DecisionModel, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    folder.mkdir(parents=True)
    file_of: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        file = f"model-{len(set(file_of.values())) + 1:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        file_of.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, weight in weights:
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            flush()
        shard[name] = weight.detach().to("cpu", copy=True)
    flush()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": file_of}, indent=2))
    config = copy.deepcopy(model.backbone.config)
    config.tie_word_embeddings = _OUTPUT_EMBEDDINGS not in file_of
    config.save_pretrained(folder)
