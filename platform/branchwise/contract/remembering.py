"""Remembering what was worked out for recent questions, since callers mostly repeat them."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from pydantic import TypeAdapter

from branchwise.contract.requests import Question, content_json

MAX_QUESTIONS = 2048
LONGEST_BYTES = 20_000
parse_question: Callable[[bytes], Question] = TypeAdapter(Question).validate_json

Result = TypeVar("Result")


def remembering(function: Callable[[Question], Result]) -> Callable[[Question], Result]:
    """Returns `function` with a cache. It is given each question's content, without any label."""

    def from_json(content: bytes) -> Result:
        return function(parse_question(content))

    recent = lru_cache(MAX_QUESTIONS)(from_json)

    def remembered(question: Question) -> Result:
        content = content_json(question)
        return recent(content) if len(content) <= LONGEST_BYTES else from_json(content)

    return remembered
