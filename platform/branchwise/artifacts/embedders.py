"""What a new model must know of a backbone that was trained to embed or to rank texts."""

import re
from pathlib import Path
from typing import Any

from branchwise.artifacts.hub import MODULES
from branchwise.contract.json import load_json
from branchwise.errors import InputError
from branchwise.model.spec import EncoderTemplate, ModelSpec
from branchwise.storage.location import Location

_LENGTH = "sentence_bert_config.json"
# e5's files name no prompt, though it was trained with one. Its authors give this for classification.
_E5 = re.compile(r"(?<![a-z0-9])e5[-_](small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PREFIX = "query: "


def refuse_causal_embedder(name: str, folder: Path) -> None:
    if (folder / MODULES).is_file():
        raise InputError(
            f"The backbone {name!r} is refused: it is a causal model that was tuned to embed or rank texts, "
            "so it no longer predicts words. Name the language model that it came from, or an encoder."
        )


def _scores_pairs(config: Any) -> bool:
    """Whether it is a reranker, with its one score, or an entailment model."""
    classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    labels = " ".join(map(str, config.id2label.values())).lower()
    return classifies and (config.num_labels == 1 or "entail" in labels)


def adapt_to_embedder(spec: ModelSpec, pretrained: Any, config: Any, folder: Path) -> None:
    """Has a new spec read its backbone as that was trained to be read, or refuses the backbone."""
    template = spec.template
    name = spec.backbone.name
    if not isinstance(template, EncoderTemplate):
        refuse_causal_embedder(name, folder)
        return
    if template.layout != "apart":
        return
    is_sentence_encoder = (folder / MODULES).is_file()
    if _scores_pairs(config):
        raise InputError(
            f"The backbone {name!r} is refused: it is a cross-encoder, which scores two texts together and "
            "gives no vector of one. Name a sentence encoder, or train it with `layout: joint`."
        )
    lengths = load_json((folder / _LENGTH).read_bytes()) if (folder / _LENGTH).is_file() else {}
    if is_sentence_encoder and not lengths.get("max_seq_length"):  # newer releases keep it in the tokenizer
        template.window = int(min(template.window, pretrained.model_max_length))
    if _E5.search(name if spec.backbone.revision else Location(name).name) and not template.state_prefix:
        template.state_prefix = template.option_prefix = _E5_PREFIX
