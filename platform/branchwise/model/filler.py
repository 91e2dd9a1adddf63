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


def draw_sentences(tokens: float, tokenizer: SafeTokenizer, rng: Generator) -> list[str]:
    sentences: list[str] = []
    while True:
        sentence = " ".join(words[rng.integers(len(words))] for words in _SENTENCE)
        tokens -= len(tokenizer.encode(f" {sentence}"))
        if tokens < 0:
            return sentences
        sentences.append(sentence)


def bury(state: Any, max_tokens: int, tokenizer: SafeTokenizer, rng: Generator) -> Any:
    """Returns the state, whole and in its own shape, at any depth in up to `max_tokens` of filler."""
    sentences = draw_sentences(rng.uniform(0, 1) * max_tokens, tokenizer, rng)
    depth = rng.integers(len(sentences) + 1)
    before = [" ".join(sentences[:depth])] if depth > 0 else []
    after = [" ".join(sentences[depth:])] if depth < len(sentences) else []
    if isinstance(state, dict):
        fields = [
            *(("preamble", text) for text in before),
            *state.items(),
            *(("appendix", text) for text in after),
        ]
        return dict(fields) | state  # the state's own fields win
    if isinstance(state, list):
        return [*before, *state, *after]
    return "\n\n".join([*before, state, *after])
