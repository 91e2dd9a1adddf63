"""Holding a state to the token limit: refusing it, or shortening it as the recipe says."""

from bisect import bisect_left
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

from branchwise.contract.json import as_text
from branchwise.contract.records import Record
from branchwise.errors import TokenLimitError
from branchwise.model.family import get_family
from branchwise.model.rendering import Askable, Rendered
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.rows.lengths import TokenCounter
from branchwise.rows.recipe import RowRules, TooLong

GAP = " ... "


class Truncator:
    """Renders records and requests within the token limit, as the recipe's `too_long` says."""

    def __init__(self, recipe: RowRules, spec: ModelSpec, tokenizer: SafeTokenizer) -> None:
        spec = spec.model_copy(update={"limits": spec.limits.model_copy()})
        spec.limits.path_tokens = min(spec.limits.path_tokens, recipe.max_tokens or spec.limits.path_tokens)
        self.renderer = get_family(spec).renderer(spec, tokenizer)
        self._way = recipe.too_long
        self._usage: dict[tuple[Hashable, int | None], int] = {}

    @cached_property
    def _count_tokens(self) -> TokenCounter:
        return TokenCounter(self.renderer.count_state_tokens, self.renderer.tokenizer.backend)

    def measure(self, record: Record, questions_key: Hashable = None) -> tuple[int, bool]:
        """Fits a record. Returns its number of tokens, and whether it had to be shortened.

        Records with equal keys must ask the same. Of their texts, one of each length is rendered.
        """
        length = None
        if questions_key and isinstance(record.state, str):
            with suppress(TokenLimitError):
                length = self._count_tokens(record.state)
        if usage := self._usage.get((questions_key, length)):
            return usage, False
        rendered, is_shortened = self.fit(record)
        if length and not is_shortened:
            self._usage[questions_key, length] = rendered.usage_tokens
        return rendered.usage_tokens, is_shortened

    def _render(self, document: Askable) -> Rendered:
        if isinstance(document, Record):
            return self.renderer.render_record(document)
        return self.renderer.render(document)

    def fit(self, document: Askable) -> tuple[Rendered, bool]:
        """Returns the document rendered, and whether its state had to be shortened, which is in place."""
        try:
            return self._render(document), False
        except TokenLimitError as error:
            if self._way == "reject":
                raise TokenLimitError(f"{error} Or set the recipe's `too_long`.") from None
        whole = document.state

        def overflows(characters: int) -> bool:
            document.state = _truncate(whole, characters, self._way)
            try:
                self._render(document)
            except TokenLimitError:
                return True
            return False

        # Doubling first, so that an enormous state is never tokenised far past the limit.
        max_length = self.renderer.spec.limits.path_tokens
        size = len(as_text(whole))
        while max_length < size and not overflows(max_length):
            max_length *= 2
        max_fitting = bisect_left(range(1, max_length + 1), True, key=overflows)
        if overflows(max(max_fitting, 1)):  # which also leaves the state at that length
            raise TokenLimitError(
                "its questions leave no room for a state. Shorten them, or raise `max_tokens`."
            )
        return self._render(document), True


def _truncate(value: Any, characters: int, way: TooLong) -> Any:
    """Returns about that many characters of a value: a list in whole turns, and an object in each field."""
    if isinstance(value, dict):
        return {key: _truncate(item, characters, way) for key, item in value.items()}
    if not isinstance(value, str | list) or len(as_text(value)) <= characters:
        return value
    at_start = {"keep_start": characters, "keep_end": 0}.get(way, (characters + 1) // 2)
    at_end = characters - at_start
    if isinstance(value, str):
        gap = GAP if at_start and at_end else ""
        return value[:at_start] + gap + value[len(value) - at_end :]
    if len(value) == 1:
        return [_truncate(value[0], characters, way)]
    start = _leading(value[:-1] if at_end else value, at_start, "keep_start")
    rest = value[len(start) :]
    end = _leading(rest[::-1], at_end, "keep_end")[::-1]
    return start + end


def _leading(turns: list[Any], characters: int, way: TooLong) -> list[Any]:
    """Returns the first turns that fit. Only a first turn that is too long by itself is truncated."""
    if not characters:
        return []
    kept: list[Any] = []
    for turn in turns:
        size = len(as_text(turn)) + 1
        if size > characters:
            return kept or [_truncate(turn, characters, way)]
        kept.append(turn)
        characters -= size
    return kept
