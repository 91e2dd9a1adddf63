"""Turning users' text into tokens that can never be mistaken for the template's own."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from tokenizers import Tokenizer

Tokens = tuple[int, ...]

# Option names and cues recur in every request; states do not, and would only fill the memory.
_SHORT_TEXT = 64


class SafeTokenizer:
    """Reads a special token's spelling as ordinary text, and never truncates or pads."""

    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend
        backend.encode_special_tokens = True
        backend.no_truncation()
        backend.no_padding()
        self._longest_token = max(map(len, backend.get_vocab()))
        self._remembered = lru_cache(8192)(self._encode)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer forgets `encode_special_tokens` when pickled, and text could then forge a delimiter.
        return SafeTokenizer, (self.backend,)

    def _encode(self, text: str) -> Tokens:
        return tuple(self.backend.encode(text, add_special_tokens=False).ids)

    def encode(self, text: str) -> Tokens:
        return self._remembered(text) if len(text) <= _SHORT_TEXT else self._encode(text)

    def encode_plain(self, text: str, reserved: frozenset[int]) -> Tokens:
        """Spells out any reserved token. SentencePiece would make one of `</s>`, and Qwen of `<think>`."""
        return self._spell_reserved(self.encode(text), reserved)

    def encode_many(self, texts: Sequence[str], reserved: frozenset[int]) -> list[Tokens]:
        """Does as `encode_plain`, on every core, and remembers nothing."""
        if len(texts) == 1:  # waking the threads would take longer
            return [self._spell_reserved(self._encode(texts[0]), reserved)]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [self._spell_reserved(tuple(encoding.ids), reserved) for encoding in encodings]

    def _spell_reserved(self, tokens: Tokens, reserved: frozenset[int]) -> Tokens:
        if reserved.isdisjoint(tokens):
            return tokens
        spelled = (self._spell_token(token) if token in reserved else (token,) for token in tokens)
        return tuple(chain.from_iterable(spelled))

    def _spell_token(self, token: int) -> Tokens:
        return self.encode(" ".join(str(self.backend.id_to_token(token))))

    def min_tokens(self, text: str) -> int:
        return len(text) // self._longest_token
