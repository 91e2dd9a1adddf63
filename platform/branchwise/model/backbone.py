"""Finding and loading a pretrained backbone, and refusing those that the token tree cannot isolate."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from branchwise.errors import InputError
from branchwise.model import snapshots
from branchwise.model.attention import TREE_ATTENTION
from branchwise.model.spec import Backbone, Limits, ModelSpec, Readouts
from branchwise.model.tokens import TextEncoder, choose_template
from branchwise.storage import Place, is_uri

FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma3", "gemma3_text")


def _from_hub(load: Callable[..., Any], backbone: Backbone, *args: Any, **kwargs: Any) -> Any:
    """Asks the hub only for what the cache lacks, so a machine that has the files talks to nobody."""
    transformers.logging.disable_progress_bar()
    try:
        try:
            return load(backbone.name, *args, revision=backbone.revision, local_files_only=True, **kwargs)
        except (OSError, ValueError):
            return load(backbone.name, *args, revision=backbone.revision, **kwargs)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"Cannot load the backbone {backbone.name!r}: {reason} Give a hub id or a folder with a config, "
            "safetensors weights and a tokenizer. With no route to the hub, use `branchwise snapshot`."
        ) from None


def _fetch(load: Callable[..., Any], backbone: Backbone, with_weights: bool = False, **kwargs: Any) -> Any:
    if is_uri(backbone.name):
        without = () if with_weights else snapshots.WEIGHTS
        folder: Path | None = Place(backbone.name).local(without, never_changes=True)
    else:
        folder = snapshots.folder_of(backbone, with_weights)
    return _from_hub(load, Backbone(name=str(folder)) if folder else backbone, **kwargs)


def is_folder(name: str) -> bool:
    return is_uri(name) or Path(name).expanduser().is_dir()


def _as_asked(name: str) -> Backbone:
    name, _, revision = name.partition("@")
    return Backbone(name=name, revision=revision or None)


def pin(name: str) -> Backbone:
    """Fixes a name to an absolute folder, or to one commit on the hub: a snapshot's, if there is one."""
    if is_folder(name):
        return Backbone(name=str(Place.at(name)))
    asked = _as_asked(name)
    commit = snapshots.commit_of(asked.name, asked.revision)
    return Backbone(
        name=asked.name, revision=commit or Path(_from_hub(hf_hub_download, asked, "config.json")).parent.name
    )


def snapshot(name: str) -> tuple[Backbone, Place]:
    """Copies a backbone from the hub to the storage."""
    if is_folder(name):
        raise InputError(f"{name} is a folder, and `submit` uploads those itself. Give a hub id.")
    asked = _as_asked(name)
    config = Path(_from_hub(hf_hub_download, asked, "config.json"))
    pinned = Backbone(name=asked.name, revision=config.parent.name)
    _check(_from_hub(AutoConfig.from_pretrained, pinned), pinned)
    # A cache may hold only some of the files, and then passes for the whole. So each is asked for.
    _from_hub(AutoTokenizer.from_pretrained, pinned)
    try:
        shards = [SAFE_WEIGHTS_NAME]
        _from_hub(hf_hub_download, pinned, SAFE_WEIGHTS_NAME)
    except InputError:
        index = Path(_from_hub(hf_hub_download, pinned, SAFE_WEIGHTS_INDEX_NAME))
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    for shard in shards:
        _from_hub(hf_hub_download, pinned, shard)
    return pinned, snapshots.save(pinned, asked.revision, config.parent)


def _check(whole: Any, backbone: Backbone) -> None:
    config, architecture, name = whole.get_text_config(), whole.model_type, backbone.name
    layer_types = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_rope = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    rope_types = {str(parameters.get("rope_type")) for parameters in per_layer_rope} & {"dynamic", "longrope"}
    if layer_types:
        reason = f"its {min(layer_types)} layers would carry one question into the next"
    elif rope_types:
        reason = f"its {min(rope_types)} RoPE lets the longest request in a pass change the others' answers"
    elif getattr(config, "attn_logit_softcapping", None):
        reason = "it soft-caps attention logits, which tree attention does not do"
    elif getattr(config, "use_bidirectional_attention", False):
        reason = "its attention is bidirectional, so a state would see its questions"
    elif architecture not in FAMILIES:
        reason = f"its architecture, {architecture}, has not been checked for isolation"
    else:
        return
    raise InputError(f"The backbone {name!r} is refused: {reason}. Supported: {', '.join(FAMILIES)}.")


def text_config(backbone: Backbone) -> Any:
    """Of a model that also reads images, only the language model is used."""
    whole = _fetch(AutoConfig.from_pretrained, backbone)
    _check(whole, backbone)
    return whole.get_text_config()


def load_tokenizer(backbone: Backbone) -> tuple[Any, TextEncoder]:
    tokenizer = _fetch(AutoTokenizer.from_pretrained, backbone)
    return tokenizer, TextEncoder(tokenizer.backend_tokenizer)


def describe_backbone(
    name: str, readouts: Readouts | None = None, schema_first_from: int | None = None
) -> tuple[ModelSpec, TextEncoder]:
    """All that rendering needs for a new model. It loads no weights."""
    backbone = pin(name)
    config = text_config(backbone)
    tokenizer, encoder = load_tokenizer(backbone)
    spec = ModelSpec(
        backbone=backbone,
        template=choose_template(tokenizer, encoder, config.vocab_size),
        schema_first_from=schema_first_from,
        readouts=readouts or Readouts(),
        canonical_order=True,
        limits=Limits(path_tokens=min(Limits().path_tokens, config.max_position_embeddings)),
    )
    return spec, encoder


def load_causal_lm(backbone: Backbone, dtype: torch.dtype) -> Any:
    text_config(backbone)
    return _fetch(
        AutoModelForCausalLM.from_pretrained,
        backbone,
        with_weights=True,
        dtype=dtype,
        attn_implementation=TREE_ATTENTION,
        use_safetensors=True,
    )
