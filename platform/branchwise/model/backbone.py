"""Finding and loading a pretrained backbone, and refusing those that the token tree cannot isolate."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from branchwise.errors import InputError
from branchwise.model.attention import TREE_ATTENTION
from branchwise.model.spec import Backbone, Limits, ModelSpec, Readouts
from branchwise.model.tokens import TextEncoder, choose_template

FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma3", "gemma3_text")


def _fetch(load: Callable[..., Any], backbone: Backbone, *args: Any, **kwargs: Any) -> Any:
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
            f"Cannot load the backbone {backbone.name!r}: {reason} Give a hub id or a folder with a "
            "config, safetensors weights and a tokenizer."
        ) from None


def pin(name: str) -> Backbone:
    """Fixes a name to an absolute folder or to one commit on the hub."""
    if Path(name).expanduser().is_dir():
        return Backbone(name=str(Path(name).expanduser().resolve()))
    config_path = _fetch(hf_hub_download, Backbone(name=name), "config.json")
    return Backbone(name=name, revision=Path(config_path).parent.name)


def _check_supported(config: Any, architecture: str, name: str) -> None:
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
    _check_supported(whole.get_text_config(), whole.model_type, backbone.name)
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
        dtype=dtype,
        attn_implementation=TREE_ATTENTION,
        use_safetensors=True,
    )
