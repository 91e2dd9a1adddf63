"""Remembering what was worked out for recent questions, since callers mostly repeat them."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from pydantic import TypeAdapter

from branchwise.contract.requests import Question, content_json

MAX_QUESTIONS = 2048
MAX_BYTES = 20_000
_parse: Callable[[bytes], Question] = TypeAdapter(Question).validate_json
_parse_recent = lru_cache(MAX_QUESTIONS)(_parse)

Result = TypeVar("Result")


def recall_question(content: bytes) -> Question:
    """Undoes `content_json`. The result may be shared, and so must not be changed."""
    return _parse_recent(content) if len(content) <= MAX_BYTES else _parse(content)


def remembering(function: Callable[[Question], Result]) -> Callable[[Question], Result]:
    """Returns `function` with a cache. It is given each question's content, without any label."""

    def from_json(content: bytes) -> Result:
        return function(_parse(content))

    recent = lru_cache(MAX_QUESTIONS)(from_json)

    def remembered(question: Question) -> Result:
        content = content_json(question)
        return recent(content) if len(content) <= MAX_BYTES else from_json(content)

    return remembered
