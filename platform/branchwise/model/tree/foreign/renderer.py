"""What the foreign templates' renderers share: limits, conversations and the encoding of users' text."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

from branchwise.contract.records import Record
from branchwise.contract.remembering import remembering
from branchwise.contract.requests import Choice, Question
from branchwise.model.rendering import Askable, Renderer, require_within
from branchwise.model.spec import ModelSpec, Template
from branchwise.model.tokenizer import SafeTokenizer, Tokens
from branchwise.model.tree.forest import Forest
from branchwise.model.tree.render import SPREAD, Asked, RenderedTree, add_turn, gather

Prepared = TypeVar("Prepared")


class ForeignRenderer(Renderer):
    """Holds requests to their limits. A subclass lays out the paths."""

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec, owner: bytes = b"") -> None:
        assert not isinstance(spec.template, Template)
        self.spec = spec
        self.tokenizer = tokenizer
        self._owner = owner
        self._reserved = frozenset(spec.template.reserved_tokens)

    @abstractmethod
    def _ask(self, state: Any, questions: Iterable[Question]) -> Asked:
        """The first question's tokens count the state too."""

    @cached_property
    def as_listed(self) -> Self:
        return type(self)(
            self.tokenizer, self.spec.model_copy(update={"canonical_order": False}), self._owner
        )

    def render(self, request: Askable) -> RenderedTree:
        asked = self._ask(self.spec.order_keys(request.state), request.questions.values())
        as_read = "the request, as the model reads it,"
        return gather(request.questions, asked, 0, self.spec.limits, as_read, SPREAD)

    def render_record(self, record: Record) -> RenderedTree:
        whole = self.render(record)
        forest = Forest(whole.paths)
        earlier = []
        turns = self.spec.order_keys(record.state)
        for count in range(1, record.num_prefixes):
            for rendered, _ in self._ask(turns[:count], record.questions.values()):
                earlier.append(rendered)
                add_turn(forest, rendered, self.spec.limits)
        return RenderedTree([*earlier, *whole.questions], whole.usage_tokens, forest.num_tokens)

    def _remembering(self, prepare: Callable[[Question], Prepared]) -> Callable[[Question], Prepared]:
        """Returns `prepare` for questions as training spelled them, which remembers the recent ones."""
        return remembering(lambda question: prepare(self.spec.as_trained(question)))

    def _order_of(self, question: Question) -> Sequence[int]:
        """Returns, for each option as the model reads it, its place in the caller's list."""
        outcomes = question.outcomes
        if self.spec.canonical_order and isinstance(question, Choice):
            return sorted(range(len(outcomes)), key=outcomes.__getitem__)
        return range(len(outcomes))

    def _encode(self, text: str, what: str, spent: int = 0) -> Tokens:
        """Tokenises text that shares the limit with `spent` tokens. An enormous one is refused unread."""
        limit = self.spec.limits.path_tokens
        require_within(spent + self.tokenizer.fewest_tokens(text), limit, what, "Shorten it.")
        tokens = self.tokenizer.encode_without(text, self._reserved)
        require_within(spent + len(tokens), limit, what, "Shorten it.")
        return tokens
