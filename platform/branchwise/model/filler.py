"""Sentences that bear on no question, to make long states out of short ones."""

from typing import Any

from numpy.random import Generator

from branchwise.model.tokenizer import SafeTokenizer

_SENTENCE = (
    ("The", "One", "Another", "That"),
    ("grey", "narrow", "wooden", "square", "plain", "tall", "pale", "round"),
    ("shelf", "fence", "bench", "gate", "lamp", "wall", "table", "stone", "path", "ladder"),
    ("stands", "lies", "is", "sits", "remains"),
    ("beside", "behind", "near", "opposite", "north of", "west of"),
    ("the field.", "the shed.", "the hill.", "the stairs.", "the pond.", "the hedge.", "the yard."),
)


def sentences_within(tokens: float, tokenizer: SafeTokenizer, rng: Generator) -> list[str]:
    sentences: list[str] = []
    while True:
        sentence = " ".join(words[rng.integers(len(words))] for words in _SENTENCE)
        if (tokens := tokens - len(tokenizer.encode(f" {sentence}"))) < 0:
            return sentences
        sentences.append(sentence)


def bury(state: Any, most_tokens: int, tokenizer: SafeTokenizer, rng: Generator) -> Any:
    """Up to that many tokens are added, with the state whole, at any depth, and in its own shape."""
    sentences = sentences_within(rng.uniform(0, 1) * most_tokens, tokenizer, rng)
    depth = rng.integers(len(sentences) + 1)
    before, after = ([" ".join(part)] if part else [] for part in (sentences[:depth], sentences[depth:]))
    if isinstance(state, dict):
        fields = [
            *(("preamble", text) for text in before),
            *state.items(),
            *(("appendix", text) for text in after),
        ]
        return dict(fields) | state  # the state's own fields win
    return [*before, *state, *after] if isinstance(state, list) else "\n\n".join([*before, state, *after])
