"""A new encoder's template: its special tokens, and how its own files say to pool and prefix a text."""

import re
from pathlib import Path
from typing import Any

from branchwise.contract.json import load_json
from branchwise.errors import InputError, error_prefix
from branchwise.model.encoder.architectures import get_context, is_classifier
from branchwise.model.spec import EncoderLayout, EncoderTemplate, ModelSpec, PairSettings

# What sentence-transformers saves beside a model. Without the first, the others mean nothing.
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
LENGTH = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
FILES = (MODULES, POOLING, LENGTH, PROMPTS)

_POOLING_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
# e5's files name no prompt, though it was trained with one. Its authors give this for classification.
_E5 = re.compile(r"(?<![a-z0-9])e5[-_](small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PREFIX = "query: "
_TRY_JOINT = "Choose another backbone, or set `layout: joint`."


def new_template(pretrained: Any, config: Any, folder: Path, layout: EncoderLayout) -> EncoderTemplate:
    """`pretrained` is transformers' tokenizer, and `folder` holds the backbone's files."""
    needed = ["cls_token", "sep_token", *(["mask_token"] if layout == "joint" else [])]
    for name in needed:
        if getattr(pretrained, f"{name}_id") is None:
            raise InputError(f"The backbone's tokenizer has no {name}. Choose another backbone.")
    fields = {
        "layout": layout,
        "start_token": pretrained.cls_token_id,
        "delimiter_token": pretrained.sep_token_id,
        "marker_token": pretrained.mask_token_id,
        "reserved_tokens": sorted(set(pretrained.all_special_ids) - {pretrained.unk_token_id}),
        "window": get_context(config),
    }
    if layout == "pair":
        fields["pair"] = _pair_settings(pretrained, config)
        fields["pooling"] = getattr(config, "classifier_pooling", "cls")
    try:
        if layout == "apart" and (folder / MODULES).is_file():
            fields |= _sentence_settings(folder, get_context(config))
        return EncoderTemplate.model_validate(fields)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"The sentence-transformers files in {folder} are damaged. Copy the backbone again."
        ) from None


def adapt_to_embedder(spec: ModelSpec, pretrained: Any, config: Any, folder: Path, name: str) -> None:
    template = spec.template
    if not (isinstance(template, EncoderTemplate) and template.kind == "apart"):
        return
    if scores_pairs(config):
        raise InputError(
            f"The backbone {spec.backbone.name!r} is refused: it is a cross-encoder, which scores two texts "
            "together and gives no vector of one. Name a sentence encoder, or leave out `layout`."
        )
    # Newer releases of sentence-transformers keep the length in the tokenizer.
    if (folder / MODULES).is_file() and not _read(folder / LENGTH).get("max_seq_length"):
        template.window = int(min(template.window, pretrained.model_max_length))
    if _E5.search(name) and not template.state_prefix:
        template.state_prefix = template.option_prefix = _E5_PREFIX


def _find_label(config: Any, *openings: str) -> int | None:
    return next(
        (int(key) for key, name in config.id2label.items() if str(name).lower().startswith(openings)), None
    )


def scores_pairs(config: Any) -> bool:
    """Whether it is a reranker, with its one score, or an entailment model."""
    return is_classifier(config) and (config.num_labels == 1 or _find_label(config, "entail") is not None)


def _pair_settings(pretrained: Any, config: Any) -> PairSettings:
    """Learns from one pair how the tokenizer joins two texts."""
    if not scores_pairs(config):
        raise InputError(
            "`layout: pair` needs a reranker, which gives one score, or a model with an `entailment` label. "
            "This backbone is neither, so leave out `layout`."
        )
    start, end = pretrained.cls_token_id, pretrained.sep_token_id
    joined = pretrained("a", "a")
    tokens, text = joined["input_ids"], pretrained("a", add_special_tokens=False)["input_ids"]
    between = [end] * (len(tokens) - 2 * len(text) - 2)
    if not between or tokens != [start, *text, *between, *text, end]:
        raise InputError(
            "The backbone's tokenizer does not join two texts with its sep_token. Choose another."
        )
    has_types = getattr(config, "type_vocab_size", 1) > 1 and any(joined.get("token_type_ids", ()))
    yes_label, no_label = _find_label(config, "entail") or 0, None
    if config.num_labels > 1:
        no_label = _find_label(config, "contra", "not", "non")
        no_label = int(not yes_label) if no_label is None else no_label
    return PairSettings(between=between, has_second_type=has_types, yes_label=yes_label, no_label=no_label)


def _read(path: Path) -> Any:
    with error_prefix(str(path)):
        return load_json(path.read_bytes()) if path.is_file() else {}


def _sentence_settings(folder: Path, context: int) -> dict[str, Any]:
    kinds = {module["type"].rpartition(".")[2] for module in _read(folder / MODULES)}
    if others := kinds - {"Transformer", "Pooling", "Normalize"}:
        raise InputError(
            f"The backbone's embedding needs a {min(others)} module, which is not run. {_TRY_JOINT}"
        )
    length = _read(folder / LENGTH)
    listed = _read(folder / PROMPTS)
    prompts = listed.get("prompts") or {}
    default = prompts.get(listed.get("default_prompt_name")) or ""
    return {
        "pooling": _pooling(_read(folder / POOLING)),
        "window": min(context, length.get("max_seq_length") or context),
        "lower_case": bool(length.get("do_lower_case")),
        "state_prefix": prompts.get("query") or default,
        "option_prefix": prompts.get("document") or prompts.get("passage") or default,
    }


def _pooling(settings: dict[str, Any]) -> str:
    """Reads the mode, which newer files name and older ones flag."""
    named = settings.get("pooling_mode") or []
    modes = [named] if isinstance(named, str) else list(named)
    for flag, is_on in settings.items():
        if flag.startswith("pooling_mode_") and is_on:
            modes.append(_POOLING_FLAGS.get(flag, flag.removeprefix("pooling_mode_")))
    if not settings.get("include_prompt", True):
        modes.append("leaving out its prompt")
    if modes not in ([], ["mean"], ["cls"]):
        raise InputError(f"The backbone pools by {' and '.join(modes)}, and not by mean or cls. {_TRY_JOINT}")
    return str(modes[0]) if modes else "mean"
