"""Requests whose state is read anew in every sequence, as in the `joint` and `pair` layouts."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self, cast

from branchwise.model.rendering import Rendered
from branchwise.model.tokenizer import Tokens


@dataclass(frozen=True)
class ScoredSequence:
    """Tokens that are read together, and give some of a question's logits."""

    key: bytes
    tokens: Tokens
    num_logits: int


@dataclass(frozen=True)
class RenderedSequences(Rendered):
    """Each question's sequences, whose logits are its own, end to end. Those are its parts."""

    questions: Sequence[Sequence[ScoredSequence]]
    usage_tokens: int

    @cached_property
    def sequences(self) -> list[ScoredSequence]:
        return list(chain.from_iterable(self.questions))

    @cached_property
    def parts(self) -> Mapping[bytes, int]:
        return {sequence.key: len(sequence.tokens) for sequence in self.sequences}

    def __post_init__(self) -> None:
        object.__setattr__(self, "compute_tokens", sum(self.parts.values()))

    @property
    def affinity_key(self) -> list[bytes]:
        """Requests share nothing, so those of like length go together."""
        return [self.longest_sequence.to_bytes(4), self.sequences[0].key]

    @property
    def outcome_counts(self) -> list[int]:
        return [sum(sequence.num_logits for sequence in question) for question in self.questions]

    @property
    def question_keys(self) -> list[Hashable]:
        return [tuple(sequence.key for sequence in question) for question in self.questions]

    @property
    def longest_sequence(self) -> int:
        return max(self.parts.values())

    @property
    def max_state_copies(self) -> int:
        return len(self.sequences)

    def count(self, token: int) -> int:
        return sum(sequence.tokens.count(token) for sequence in self.sequences)

    def concat(self, other: Self) -> Self:
        return type(self)([*self.questions, *other.questions], self.usage_tokens)


def list_sequences(requests: Sequence[Rendered]) -> list[Any]:
    """Returns them all, in order. A network or an engine is only ever given what its own renderer made."""
    return [each for request in cast(Sequence[RenderedSequences], requests) for each in request.sequences]


def distinct_by_length(requests: Sequence[Rendered]) -> list[Any]:
    distinct = {sequence.key: sequence for sequence in list_sequences(requests)}
    return sorted(distinct.values(), key=lambda sequence: len(sequence.tokens))
