"""Turning users' text into tokens that can never be mistaken for the template's own."""

from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from branchwise.errors import InputError
from branchwise.model.spec import Template

Tokens = tuple[int, ...]

# Option names and cues recur in every request; states do not, and would only fill the memory.
_SHORT_TEXT = 64


class TextEncoder:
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
        return TextEncoder, (self.backend,)

    def _encode(self, text: str) -> Tokens:
        return tuple(self.backend.encode(text, add_special_tokens=False).ids)

    def encode(self, text: str) -> Tokens:
        return self._remembered(text) if len(text) <= _SHORT_TEXT else self._encode(text)

    def fewest_tokens(self, text: str) -> int:
        return len(text) // self._longest_token


def choose_template(tokenizer: Any, encoder: TextEncoder, vocab_size: int) -> Template:
    """The delimiter is a special token that text cannot spell, if possible one with no other job."""
    in_use = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    chat_template = str(tokenizer.chat_template or "")
    spellings = {
        token_id: token.content
        for token_id, token in encoder.backend.get_added_tokens_decoder().items()
        if token.special and token_id < vocab_size and token_id != tokenizer.unk_token_id
    }
    unforgeable = [
        token_id
        for token_id, spelling in spellings.items()
        if token_id not in encoder.encode(f"{spelling} {spelling} a{spelling}")
    ]
    if not unforgeable:
        raise InputError(
            "The backbone's tokenizer has no special token that text cannot produce, so a request could "
            "forge a delimiter. Choose another backbone."
        )
    # Among equals the last wins: vocabularies put their never-used tokens at the end.
    delimiter = max(unforgeable, key=lambda i: (i not in in_use, spellings[i] not in chat_template, i))
    return Template(start_token=tokenizer.bos_token_id, delimiter_token=delimiter)
