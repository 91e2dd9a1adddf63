"""What both layouts do to turn a request into sequences. It imports no torch.

Checkpoints are trained on these exact tokens. Any change needs a new template version.
"""

import hashlib
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, Self, TypeVar

from branchwise.contract.json import as_text
from branchwise.contract.records import Record
from branchwise.contract.remembering import remembering
from branchwise.contract.requests import Choice, Question
from branchwise.model.rendering import Askable, Rendered, Renderer, require_within
from branchwise.model.spec import EncoderTemplate, ModelSpec
from branchwise.model.tokenizer import SafeTokenizer, Tokens

_EMPTY_DIGEST = hashlib.blake2b(digest_size=16)


def key_of(*parts: Sequence[int] | bytes) -> bytes:
    digest = _EMPTY_DIGEST.copy()
    for part in parts:
        digest.update(len(part).to_bytes(4))
        if part:
            digest.update(part if isinstance(part, bytes) else array("I", part))
    return digest.digest()


def as_prose(content: Any) -> str:
    """Writes JSON as lines of `key: value`. Encoders were trained on sentences, and brackets are noise."""
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        return "\n".join(f"{key}: {as_prose(value)}" for key, value in content.items())
    if isinstance(content, list):
        return "\n".join(map(as_prose, content))
    return as_text(content)


def choice_options(question: Choice) -> Iterator[str]:
    for name, description in question.criteria.items():
        spoken = name.replace("_", " ")
        yield spoken if description is None else f"{spoken}: {as_prose(description)}"


class HasTokens(Protocol):
    """A question's tokens, which depend on no state."""

    @property
    def num_tokens(self) -> int: ...


Prepared = TypeVar("Prepared", bound=HasTokens)


class EncoderRenderer(Renderer, Generic[Prepared]):
    """Holds requests to their limits, and remembers the tokens of recent questions."""

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec) -> None:
        assert isinstance(spec.template, EncoderTemplate)
        self.spec = spec
        self.tokenizer = tokenizer
        self.template = spec.template
        self._reserved = frozenset(spec.template.reserved_tokens)
        self._question = remembering(lambda question: self._prepare(spec.as_trained(question)))

    @abstractmethod
    def _prepare(self, question: Question) -> Prepared: ...

    @abstractmethod
    def _state_tokens(self, state: Any) -> Tokens: ...

    @abstractmethod
    def _assemble(self, states: Sequence[Tokens], questions: Sequence[Prepared], usage: int) -> Rendered:
        """Asks every question about each state, in that order."""

    @cached_property
    def as_listed(self) -> Self:
        return type(self)(self.tokenizer, self.spec.model_copy(update={"canonical_order": False}))

    def render(self, request: Askable) -> Rendered:
        return self.bind(request.questions)(request.state)

    def bind(self, questions: Mapping[str, Question]) -> Callable[[Any], Rendered]:
        """Once a state has fitted, later ones cost nothing for each question."""
        limits = self.spec.limits
        prepared: list[Prepared] = []
        total = capacity = 0

        def render(state: Any) -> Rendered:
            nonlocal prepared, total, capacity
            tokens = self._state_tokens(state if isinstance(state, str) else self.spec.order_keys(state))
            if not prepared or len(tokens) > capacity:
                found = self._fit_questions(len(tokens), questions)
                sizes = [question.num_tokens for question in found]
                total = sum(sizes)
                capacity = min(limits.path_tokens - max(sizes), limits.request_tokens - total)
                prepared = found
            return self._assemble([tokens], prepared, len(tokens) + total)

        return render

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
                mend = "Spread its questions over several requests."
                require_within(usage, limits.request_tokens, "the request", mend)
        return prepared

    def render_record(self, record: Record) -> Rendered:
        ordered = self.spec.order_keys(record.state)
        state = self._state_tokens(ordered)
        questions = self._fit_questions(len(state), record.questions)
        usage = len(state) + sum(question.num_tokens for question in questions)
        prefixes = []
        total = 0
        for count in range(1, record.num_prefixes):
            prefixes.append(self._state_tokens(ordered[:count]))
            total += len(prefixes[-1])
            what = "the conversation, read again after every turn,"
            require_within(total, self.spec.limits.forest_tokens, what, "Join its turns into fewer.")
        return self._assemble([*prefixes, state], questions, usage)

    def _encode(self, text: str, what: str, spent: int = 0) -> Tokens:
        """Tokenises text that shares the limit with `spent` tokens. An enormous one is refused unread."""
        limit = self.spec.limits.path_tokens
        count = self.tokenizer.fewest_tokens(text)
        if spent + count <= limit:
            text = text.lower() if self.template.lower_case else text
            tokens = self.tokenizer.encode_without(text, self._reserved)
            count = len(tokens)
        require_within(spent + count, limit, what, "Shorten it.")
        return tokens
