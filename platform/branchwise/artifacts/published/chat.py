"""A stock chat model. Its chat template is rendered once, in Jinja's sandbox, and kept as tokens."""

import re
from collections.abc import Sequence
from itertools import chain, product
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from branchwise.artifacts.backbones import load_tokenizer, settings_folder, text_config
from branchwise.artifacts.published.converted import Converted, cap_limits, control_tokens, with_fixed_date
from branchwise.contract.requests import MAX_OPTIONS
from branchwise.errors import InputError, first_line
from branchwise.model.family import choose_family, get_family
from branchwise.model.spec import Backbone, ChatTemplate, ModelSpec, WordReplies

# Chosen by `make bench-chat`. Four orders gain about a point, for twice the menus' tokens.
ORDERS = 2
PRIOR_WEIGHT = 0.0
CUE = "Answer:"
WORDS = WordReplies(from_options={"score": 3, "choice": 10}, prior_weight=0.75)
# A model with fewer weights cannot tell which letter an option has.
MIN_WEIGHTS_FOR_LETTERS = 10**9
SMALL_MODELS_WORDS = WordReplies(from_options={"score": 2, "choice": 2}, prior_weight=WORDS.prior_weight)

_PLACEHOLDER = "USERTEXTGOESHERE"
_OPEN_THOUGHTS = re.compile(
    r"([<\[](?![^>\]]*(?:/|end|no))[\w|:]*(?:think|thought|reason)[\w|]*[>\]])\s*\Z", re.IGNORECASE
)


def convert(backbone: Backbone) -> Converted:
    import torch

    config = text_config(backbone)
    pretrained, _ = load_tokenizer(backbone)
    template = chat_template(pretrained)
    limits = cap_limits(config.max_position_embeddings)
    spec = ModelSpec(backbone=backbone, template=template, canonical_order=True, limits=limits)
    if get_family(spec) is not choose_family(config):
        raise InputError("it is not a causal language model. Name an encoder after base:.")
    is_small = get_family(spec).shape(config).weights < MIN_WEIGHTS_FOR_LETTERS
    template.words = SMALL_MODELS_WORDS if is_small else WORDS
    get_family(spec).adapt_to_embedder(spec, pretrained, config, settings_folder(backbone), backbone.name)
    return Converted(
        spec, pretrained, {"labels.weight": torch.zeros(template.num_rows, config.hidden_size + 1)}
    )


def chat_template(
    pretrained: Any, orders: int = ORDERS, prior_weight: float = PRIOR_WEIGHT, cue: str = CUE
) -> ChatTemplate:
    """Returns one that reads letters alone. `cue` is how the reply begins, before its label."""
    before, after = _around_the_text(pretrained)
    after = _close_thoughts(after, pretrained)

    def encode(text: str) -> list[int]:
        return list(pretrained.encode(text, add_special_tokens=False, split_special_tokens=False))

    def find_token(label: str) -> int | None:
        # After the cue, since some tokenizers spell a text's first word otherwise.
        *before_it, token = encode(f"{cue} {label}".lstrip())
        return token if before_it == encode(cue) and token != pretrained.unk_token_id else None

    reserved = control_tokens(pretrained, str(pretrained.chat_template) + after)
    closing = encode(after + cue)
    delimiter = next((token for token in closing if token in reserved), None)
    markers = pretrained.convert_ids_to_tokens(reserved)
    if delimiter is None or not encode(before) or not _is_only_markers(after, markers):
        raise InputError("its chat template marks turns with ordinary text, so a request could forge one.")
    no = find_token("No")
    yes = find_token("Yes")
    if no is None or yes is None:
        raise InputError("its tokenizer has no single token for Yes or for No.")
    pairs = chain(product(ascii_uppercase, repeat=2), product(ascii_uppercase, ascii_lowercase))
    labels: dict[str, int] = {}
    for label in chain(ascii_uppercase, map("".join, pairs)):
        token = find_token(label)
        if token is not None and token not in labels.values() and len(labels) < MAX_OPTIONS:
            labels[label] = token
    return ChatTemplate(
        opening=encode(before),
        closing=closing,
        delimiter_token=delimiter,
        reserved_tokens=reserved,
        labels=labels,
        no_and_yes=(no, yes),
        orders=orders,
        prior_weight=prior_weight,
    )


def _close_thoughts(closing: str, pretrained: Any) -> str:
    """Ends the thoughts that some templates always begin, or the answer would be read inside them."""
    opened = _OPEN_THOUGHTS.search(closing)
    if not opened:
        return closing
    marker = opened[1]
    end = f"{marker[0]}/{marker[1:]}"
    if end not in pretrained.get_added_vocab():
        raise InputError(f"its chat template always begins thoughts with {marker}, and no token ends them.")
    return f"{closing[: opened.end(1)]}\n\n{end}\n\n"


def _is_only_markers(text: str, markers: Sequence[str]) -> bool:
    """Whether the text has nothing but control tokens, each perhaps with a role's name, and spaces."""
    first, *others = re.split("|".join(map(re.escape, markers)), text)
    return not first.strip() and all(re.fullmatch(r"\w*\s*", piece) for piece in others)


def _around_the_text(pretrained: Any) -> tuple[str, str]:
    if not pretrained.chat_template:
        raise InputError("it has no chat template. Name the model's instruction-tuned form.")
    try:
        prompt = pretrained.apply_chat_template(
            [{"role": "user", "content": _PLACEHOLDER}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=with_fixed_date(pretrained.get_chat_template()),
        )
    except Exception as error:  # a template may raise anything
        raise InputError(f"its chat template fails: {first_line(error)}") from None
    if prompt.count(_PLACEHOLDER) != 1:
        raise InputError("its chat template does not write the user's text once, as it is.")
    before, _, after = prompt.partition(_PLACEHOLDER)
    return before, after
