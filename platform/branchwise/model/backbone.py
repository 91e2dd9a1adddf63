"""Finding and loading a pretrained backbone, and refusing those that the token tree cannot isolate."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from branchwise.errors import InputError, first_line
from branchwise.model import hub, snapshots
from branchwise.model.spec import Backbone, Limits, ModelSpec, Readouts
from branchwise.model.tokens import TextEncoder, choose_template
from branchwise.storage import Place, StorageError, is_uri

FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma3", "gemma3_text")
# Real backbones pad their embeddings by a few hundred rows at most.
LEAST_SHARE_OF_VOCABULARY = 0.25


def _load(from_pretrained: Callable[..., Any], backbone: Backbone, folder: Path, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        return from_pretrained(str(folder), local_files_only=True, **options)
    except (OSError, ValueError) as error:
        reason = first_line(error)
        raise InputError(f"Cannot load the backbone {backbone.name!r}: {reason} {hub.WHAT_TO_GIVE}") from None


def _stored(backbone: Backbone, with_weights: bool = False) -> Path | None:
    """Its folder or its snapshot. None if it must come from the hub."""
    if is_folder(backbone.name):
        without = () if with_weights else snapshots.WEIGHTS
        return Place.at(backbone.name).local(without, never_changes=True)
    return snapshots.folder_of(backbone, with_weights)


def _tokenizer_folder(backbone: Backbone) -> Path:
    if not (folder := _stored(backbone)):
        return hub.fetch_tokenizer(backbone)
    if is_folder(backbone.name) or hub.has_vocabulary(folder):
        return folder
    # A snapshot without its tokenizer, which the storage may have gained since this machine's copy.
    if hub.has_vocabulary(folder := snapshots.latest_copy(backbone)):
        return folder
    try:
        folder = hub.fetch_tokenizer(backbone)
    except InputError:
        raise InputError(
            f"The snapshot of {backbone.name!r} has no tokenizer, and the hub did not give one. To complete "
            f"it, run `branchwise snapshot {backbone.name}@{backbone.revision}` on a machine that reaches "
            "the hub."
        ) from None
    with suppress(StorageError):  # serving nodes may only read
        snapshots.complete(backbone, folder)
    return folder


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
    return Backbone(name=asked.name, revision=commit or hub.fetch_config(asked).name)


def snapshot(name: str) -> tuple[Backbone, Place]:
    """Copies a backbone from the hub to the storage."""
    if is_folder(name):
        raise InputError(f"{name} is a folder, and `submit` uploads those itself. Give a hub id.")
    asked = _as_asked(name)
    folder = hub.fetch_latest_config(asked)
    pinned = Backbone(name=asked.name, revision=folder.name)
    config = _text_config_in(folder, pinned)
    _tokenizer_in(hub.fetch_tokenizer(pinned), pinned, config.vocab_size)
    return pinned, snapshots.save(pinned, asked.revision, hub.fetch_weights(pinned))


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


def _text_config_in(folder: Path, backbone: Backbone) -> Any:
    whole = _load(AutoConfig.from_pretrained, backbone, folder)
    _check(whole, backbone)
    return whole.get_text_config()


def text_config(backbone: Backbone) -> Any:
    """Of a model that also reads images, only the language model is used."""
    return _text_config_in(_stored(backbone) or hub.fetch_config(backbone), backbone)


def _tokenizer_in(folder: Path, backbone: Backbone, vocab_size: int) -> Any:
    """Given no files, transformers makes up a tokenizer of a few tokens for some families."""
    tokenizer = _load(AutoTokenizer.from_pretrained, backbone, folder)
    if len(tokenizer) < LEAST_SHARE_OF_VOCABULARY * vocab_size:
        raise InputError(
            f"The backbone {backbone.name!r} is refused: its tokenizer has {len(tokenizer):,} tokens, and "
            f"its config {vocab_size:,}. Its tokenizer.json is missing, or belongs to another model."
        )
    return tokenizer


def load_tokenizer(backbone: Backbone) -> tuple[Any, TextEncoder]:
    vocab_size = text_config(backbone).vocab_size
    tokenizer = _tokenizer_in(_tokenizer_folder(backbone), backbone, vocab_size)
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
    from branchwise.model.attention import TREE_ATTENTION  # seconds that a mere tokenizer need not wait

    text_config(backbone)
    return _load(
        transformers.AutoModelForCausalLM.from_pretrained,
        backbone,
        _stored(backbone, with_weights=True) or hub.fetch_weights(backbone),
        dtype=dtype,
        attn_implementation=TREE_ATTENTION,
        use_safetensors=True,
        # Or, with the weights on a GPU, transformers downloads code that is chosen for inference only.
        use_kernels=False,
    )
