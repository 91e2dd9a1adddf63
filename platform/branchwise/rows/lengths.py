"""Counting a text's tokens word by word, which is several times as fast as tokenising it."""

import json
import re
from collections.abc import Callable
from itertools import filterfalse, islice

from tokenizers import Tokenizer

MAX_WORDS = 100_000
MAX_WORD_LENGTH = 40
# Learning a word costs about a third of tokenising a short text.
_NEW_WORDS_A_TEXT = 2
# No token of theirs spans a space, and they treat a word the same whatever is around it.
_SPLITTERS = {"BertPreTokenizer", "ByteLevel"}
_WORD_BY_WORD = {*_SPLITTERS, "Digits", "BertNormalizer", "Lowercase", "NFC", "NFKC"}
_LONE_SPACE = re.compile("(?<! ) (?! )")


def reads_word_by_word(backend: Tokenizer) -> bool:
    steps = []
    for stage, key in ((backend.normalizer, "normalizers"), (backend.pre_tokenizer, "pretokenizers")):
        if stage:
            settings = json.loads(stage.__getstate__())
            steps += settings.get(key, [settings])
    kinds = {step["type"] for step in steps if step.get("use_regex", True)}
    added = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    return (
        bool(kinds & _SPLITTERS)
        and all(step["type"] in _WORD_BY_WORD and not step.get("add_prefix_space") for step in steps)
        and not any(token.lstrip or token.rstrip or _LONE_SPACE.search(token.content) for token in added)
    )


class TokenCounter:
    """Gives the results of `count`, from what it gave for a text's words where the tokenizer allows."""

    def __init__(self, count: Callable[[str], int | None], backend: Tokenizer) -> None:
        self._count = count
        self._opening = count("a") if reads_word_by_word(backend) else None
        # A word's tokens at the start of a text, and after a space.
        self._first: dict[str, int] = {}
        self._later: dict[str, int] = {}

    def __call__(self, text: str) -> int | None:
        # A renderer may replace a marker such as [MASK] by a space.
        if not (self._opening and text.isascii() and text.isprintable()) or "[" in text or "<" in text:
            return self._count(text)
        first, *words = text.split(" ")
        try:
            return self._first[first] + sum(map(self._later.__getitem__, words))
        except KeyError:
            self._learn(self._first, [first], "", 0)
            self._learn(self._later, words, "a ", self._opening)
            return self._count(text)

    def _learn(self, known: dict[str, int], words: list[str], before: str, spent: int) -> None:
        """The empty word between two spaces stays unknown, since a run of spaces may be one token."""
        for word in islice(filterfalse(known.__contains__, words), _NEW_WORDS_A_TEXT):
            if 0 < len(word) <= MAX_WORD_LENGTH and len(known) < MAX_WORDS:
                known[word] = (self._count(before + word) or 0) - spent
