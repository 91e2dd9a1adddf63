"""Rendered requests, and what it costs to compute several in one pass. It imports no torch.

Outside its family, a rendered request shows only what a scheduler or a trainer needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, TypeVar

from branchwise.contract.json import as_text
from branchwise.contract.records import Record
from branchwise.contract.remembering import remembering
from branchwise.contract.requests import Choice, Question
from branchwise.errors import TokenLimitError
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer, Tokens

SPREAD = "Spread its questions over several requests."

Item = TypeVar("Item")


class Askable(Protocol):
    """A request or a labelled record."""

    state: Any
    questions: Any


@dataclass
class Query:
    """A state and questions that are known to be valid."""

    state: Any
    questions: Mapping[str, Question]


class Rendered(ABC):
    """A request as tokens, laid out for one family of models."""

    usage_tokens: int
    """What the caller sent: the state once, and every question."""
    compute_tokens: int
    """What a pass computes for this request alone, with nothing cached."""

    @property
    @abstractmethod
    def parts(self) -> Mapping[bytes, int]:
        """The tokens of each part, by its key. Requests in one pass compute equal parts once."""

    @property
    @abstractmethod
    def affinity_key(self) -> list[bytes]:
        """A sort key that brings together the requests that share the most."""

    @property
    @abstractmethod
    def outcome_counts(self) -> list[int]:
        """How many answers each question has."""

    @property
    @abstractmethod
    def question_keys(self) -> list[Hashable]:
        """A key for each question. Questions with equal keys get equal logits."""

    @property
    @abstractmethod
    def longest_sequence(self) -> int:
        """The most tokens that the state and one question take together."""

    @property
    def max_state_copies(self) -> int:
        """The most times that a pass computes its state."""
        return len(self.outcome_counts)

    @abstractmethod
    def count(self, token: int) -> int:
        """Returns how often the model reads that token."""

    @abstractmethod
    def concat(self, other: Self) -> Self:
        """Returns one request with the questions of both, which must have the same state."""


class Renderer(ABC):
    """Turns requests into tokens. Text past a limit is refused with a TokenLimitError."""

    gains_by_batches: ClassVar[bool] = False
    """Whether `bind_many` is quicker than rendering each state alone."""

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec, owner: bytes = b"") -> None:
        """`owner` keeps this model's parts apart from others' in a shared cache."""
        self.spec = spec
        self.tokenizer = tokenizer
        self.template: Any = spec.template
        self._owner = owner
        self._reserved = frozenset(getattr(spec.template, "reserved_tokens", ()))
        self._is_lower_case = getattr(spec.template, "lower_case", False)

    @abstractmethod
    def render(self, request: Askable) -> Rendered: ...

    def bind_many(self, questions: Mapping[str, Question]) -> Callable[[Sequence[Any]], list[Rendered]]:
        """Returns a function that renders some states, each with these questions."""
        return lambda states: [self.render(Query(state, questions)) for state in states]

    def bind(self, questions: Mapping[str, Question]) -> Callable[[Any], Rendered]:
        render = self.bind_many(questions)
        return lambda state: render([state])[0]

    @abstractmethod
    def render_record(self, record: Record) -> Rendered:
        """Renders a record. A conversation's questions come once for each prefix, the shortest first."""

    def count_state_tokens(self, text: str) -> int | None:
        """Returns a text's length as a state, if texts of equal length have equal usage and limits."""
        return None

    def with_spec(self, spec: ModelSpec) -> Self:
        return type(self)(self.tokenizer, spec, self._owner)

    @cached_property
    def as_listed(self) -> Self:
        """A renderer that leaves options in the caller's order."""
        return self.with_spec(self.spec.model_copy(update={"canonical_order": False}))

    def _remembering(self, prepare: Callable[[Question], Item]) -> Callable[[Question], Item]:
        """Returns `prepare` for questions as training spelled them, which remembers the recent ones."""
        return remembering(lambda question: prepare(self.spec.as_trained(question)))

    def _order_options(self, question: Question) -> Sequence[int]:
        """Returns, for each option as the model reads it, its place in the caller's list."""
        outcomes = question.outcomes
        if self.spec.canonical_order and isinstance(question, Choice):
            return sorted(range(len(outcomes)), key=outcomes.__getitem__)
        return range(len(outcomes))

    def _encode(self, text: str, what: str, spent: int = 0) -> Tokens:
        """Tokenises text that shares the limit with `spent` tokens. An enormous one is refused unread."""
        limit = self.spec.limits.path_tokens
        count = self.tokenizer.min_tokens(text)
        if spent + count <= limit:
            text = text.lower() if self._is_lower_case else text
            tokens = self.tokenizer.encode_plain(text, self._reserved)
            count = len(tokens)
            if spent + count <= limit:
                return tokens
        raise _past_the_limit(spent + count, limit, what, "Shorten it.")

    def _encode_many(self, texts: Sequence[str], what: str) -> list[Tokens]:
        """Does as `_encode`, for a batch."""
        limit = self.spec.limits.path_tokens
        require_within(self.tokenizer.min_tokens(max(texts, key=len)), limit, what, "Shorten it.")
        texts = [text.lower() for text in texts] if self._is_lower_case else texts
        encoded = self.tokenizer.encode_many(texts, self._reserved)
        require_within(max(map(len, encoded)), limit, what, "Shorten it.")
        return encoded


def surely_fits(state: Any, capacity: int) -> bool:
    """Whether any tokenizer makes at most that many tokens of the state. Normalising can lengthen a text."""
    text = state if isinstance(state, str) else as_text(state)
    return (2 * len(text) + 2 if text.isascii() else 8 * len(text.encode(errors="replace"))) <= capacity


class Binding:
    """Holds states to the token limits beside some questions, and tokenises no sooner than it must."""

    def __init__(self, renderer: Renderer, questions: Mapping[str, Question], may_skip: bool = False) -> None:
        """With `may_skip`, some states will need no tokens at all."""
        self.render = renderer.bind_many(questions)
        self._limits = renderer.spec.limits
        self._defers = may_skip or renderer.gains_by_batches
        self.capacity = 0
        """How many tokens of a state are known to fit. It is 0 until one has been checked."""

    def check(self, state: Any) -> Rendered | None:
        """Refuses a state that is too long. Returns its tokens, if it took them to know."""
        if self.capacity and surely_fits(state, self.capacity):
            return None
        (rendered,) = self.render([state])
        if self._defers:  # what was free beside this state is free beside the questions alone
            limits = self._limits
            capacity = min(
                limits.path_tokens - rendered.longest_sequence,
                limits.request_tokens - rendered.usage_tokens,
                (limits.forest_tokens - rendered.compute_tokens) // rendered.max_state_copies,
            )
            self.capacity = max(self.capacity, capacity)
        return rendered


def _past_the_limit(tokens: int, limit: int, what: str, mend: str) -> TokenLimitError:
    return TokenLimitError(f"{what} has at least {tokens:,} tokens, and the limit is {limit:,}. {mend}")


def require_within(tokens: int, limit: int, what: str, mend: str) -> None:
    if tokens > limit:
        raise _past_the_limit(tokens, limit, what, mend)


class Batch:
    """The cost of one pass, in tokens. Shared parts count once, and cached ones not at all."""

    def __init__(self, requests: Iterable[Rendered] = (), cached: Container[bytes] = ()) -> None:
        self._cached = cached
        self._keys: set[bytes] = set()
        self.tokens = 0
        for rendered in requests:
            self.add(rendered)

    def count_new_tokens(self, rendered: Rendered) -> int:
        """Returns the tokens that the request would add to this pass."""
        parts = rendered.parts.items()
        return sum(tokens for key, tokens in parts if key not in self._keys and key not in self._cached)

    def add(self, rendered: Rendered) -> None:
        self.tokens += self.count_new_tokens(rendered)
        self._keys.update(rendered.parts)


def fill_packs(
    items: Iterable[Item], rendered: Callable[[Item], Rendered], budget: int, cached: Container[bytes] = ()
) -> Iterator[list[Item]]:
    """Groups the items, in order, into passes of at most `budget` tokens. A larger item goes alone."""
    pack: list[Item] = []
    batch = Batch(cached=cached)
    for item in items:
        batch.add(rendered(item))
        if pack and batch.tokens > budget:
            yield pack
            pack = []
            batch = Batch([rendered(item)], cached)
        pack.append(item)
    if pack:
        yield pack
