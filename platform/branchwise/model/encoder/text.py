"""What all layouts do to turn a request into sequences. It imports no torch.

Checkpoints are trained on these exact tokens. Any change needs a new template version.
"""

import hashlib
from abc import abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

from branchwise.contract.records import Record
from branchwise.contract.requests import Question
from branchwise.model.rendering import SPREAD, Askable, Rendered, Renderer, require_within
from branchwise.model.spec import EncoderTemplate

_EMPTY_DIGEST = hashlib.blake2b(digest_size=16)


def make_key(*parts: Sequence[int] | bytes) -> bytes:
    digest = _EMPTY_DIGEST.copy()
    for part in parts:
        digest.update(len(part).to_bytes(4))
        if part:
            digest.update(part if isinstance(part, bytes) else array("I", part))
    return digest.digest()


class HasTokens(Protocol):
    """A question's tokens, which depend on no state."""

    @property
    def num_tokens(self) -> int: ...


Prepared = TypeVar("Prepared", bound=HasTokens)
State = TypeVar("State", bound=Sized)
"""A state as a layout reads it. Its length is that of its own tokens."""


class EncoderRenderer(Renderer, Generic[Prepared, State]):
    """Holds requests to their limits, and remembers the tokens of recent questions."""

    template: EncoderTemplate

    @cached_property
    def _question(self) -> Callable[[Question], Prepared]:
        return self._remembering(self._prepare)

    @abstractmethod
    def _prepare(self, question: Question) -> Prepared: ...

    @abstractmethod
    def _tokenise_states(self, states: Sequence[Any]) -> list[State]: ...

    @abstractmethod
    def _assemble(self, states: Sequence[State], questions: Sequence[Prepared], usage: int) -> Rendered:
        """Asks every question about each state, in that order."""

    def render(self, request: Askable) -> Rendered:
        return self.bind(request.questions)(request.state)

    def bind_many(self, questions: Mapping[str, Question]) -> Callable[[Sequence[Any]], list[Rendered]]:
        """Once a state has fitted, later ones cost nothing for each question."""
        limits = self.spec.limits
        prepared: list[Prepared] = []
        total = capacity = 0

        def assemble(tokens: State) -> Rendered:
            nonlocal prepared, total, capacity
            length = len(tokens)
            if not prepared or length > capacity:
                found = self._fit_questions(length, questions)
                sizes = [question.num_tokens for question in found]
                total = sum(sizes)
                capacity = min(limits.path_tokens - max(sizes), limits.request_tokens - total)
                prepared = found
            return self._assemble((tokens,), prepared, length + total)

        def render(states: Sequence[Any]) -> list[Rendered]:
            ordered = [state if isinstance(state, str) else self.spec.order_keys(state) for state in states]
            return list(map(assemble, self._tokenise_states(ordered))) if ordered else []

        return render

    def count_state_tokens(self, text: str) -> int | None:
        return len(self._tokenise_states([text])[0])

    def _fit_questions(self, state_tokens: int, questions: Mapping[str, Question]) -> list[Prepared]:
        """Returns the questions' tokens, or refuses the first that does not fit beside the state."""
        limits = self.spec.limits
        prepared = []
        usage = state_tokens
        for question_id, question in questions.items():
            prepared.append(self._question(question))
            usage += prepared[-1].num_tokens
            together = state_tokens + prepared[-1].num_tokens
            if together > limits.path_tokens or usage > limits.request_tokens:
                what = f"the state with question {question_id!r}"
                require_within(together, limits.path_tokens, what, "Shorten either.")
                require_within(usage, limits.request_tokens, "the request", SPREAD)
        return prepared

    def render_record(self, record: Record) -> Rendered:
        ordered = self.spec.order_keys(record.state)
        (state,) = self._tokenise_states([ordered])
        questions = self._fit_questions(len(state), record.questions)
        usage = len(state) + sum(question.num_tokens for question in questions)
        prefixes: list[State] = []
        total = 0
        for count in range(1, record.num_prefixes):
            prefixes += self._tokenise_states([ordered[:count]])
            total += len(prefixes[-1])
            what = "the conversation, read again after every turn,"
            require_within(total, self.spec.limits.forest_tokens, what, "Join its turns into fewer.")
        return self._assemble([*prefixes, state], questions, usage)
