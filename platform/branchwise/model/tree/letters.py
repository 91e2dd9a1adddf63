"""A question for an untrained language model: its options get letters, and the answer is a letter."""

import math
from itertools import product
from string import ascii_uppercase
from typing import Any

from branchwise.contract.json import as_text
from branchwise.contract.requests import Question
from branchwise.model.spec import ModelSpec, Template
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree.forest import extend
from branchwise.model.tree.render import RenderedQuestion, RenderedTree, list_options


class LetterRenderer:
    """Renders plain text alone, in the model's layout. An untrained pointer is the LM head at `Answer:`."""

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec) -> None:
        self._encode = tokenizer.encode
        assert isinstance(spec.template, Template)
        self._spec = spec
        self._start = () if spec.template.start_token is None else (spec.template.start_token,)
        # After Z come the pairs that are one token, since a logit scores only one.
        pairs = map("".join, product(ascii_uppercase, repeat=2))
        self._letters = [*ascii_uppercase, *sorted(pairs, key=lambda pair: len(self._encode(f" {pair}")))]

    def render(self, state: Any, question: Question) -> RenderedTree:
        encode = self._encode
        options = [text for _, text in list_options(question)]
        letters = self._letters[: len(options)]
        lines = "".join(f"{letter}. {text}\n" for letter, text in zip(letters, options, strict=True))
        menu = encode(f"Question: {as_text(question.instructions or '')}\n{lines}")
        text = encode(f"Text: {as_text(state)}\n")
        # A pointer wants a read for each option too. Its learned part is zero, so any will do.
        reads = range(len(options))
        # By the count alone: here every question is a pointer, whatever the model's own readouts.
        if len(options) >= (self._spec.schema_first_from or math.inf):
            path = extend(extend(None, self._start + menu, reads, reusable=True), text)
        else:
            path = extend(extend(None, self._start + text), menu, reads)
        cue = encode("Answer:")
        path = extend(path, cue, [len(cue) - 1])
        names = tuple(encode(f" {letter}") for letter in letters)
        asked = RenderedQuestion(question.type, "pointer", [path], len(options), names, reads)
        return RenderedTree([asked], path.end, path.end)
