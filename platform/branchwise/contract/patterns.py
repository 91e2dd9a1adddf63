"""Users' regular expressions. One engine checks and runs them all, within a time limit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import regex

from branchwise.errors import InputError

SECONDS = 0.25
SECONDS_A_CHARACTER = 1e-6
# The engine unrolls counted repeats when it compiles.
MAX_REPEATS = 100_000


class SlowPatternError(InputError):
    """A pattern ran past its time limit on some text."""


def check_pattern(pattern: str) -> str:
    repeats = 1
    for is_after_a_group, min_repeats in regex.findall(r"(\)?)\{(\d{1,30})", pattern):
        repeats = repeats * max(1, int(min_repeats)) if is_after_a_group else max(repeats, int(min_repeats))
    if repeats > MAX_REPEATS:
        raise ValueError(f"its counted repeats come to over {MAX_REPEATS:,}. Use + or * for long runs")
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


@contextmanager
def _limited(pattern: str, text: str) -> Iterator[dict[str, Any]]:
    seconds = SECONDS + SECONDS_A_CHARACTER * len(text)
    try:
        # `concurrent` frees the interpreter, so a slow pattern cannot hold up an endpoint's answers.
        yield {"timeout": seconds, "concurrent": True}
    except TimeoutError:
        raise SlowPatternError(
            f"the pattern {pattern[:100]!r} took over {seconds:.2f} s on a text of {len(text):,} characters. "
            "Rewrite it so that it does not try the same stretch of text many times."
        ) from None


def matches(pattern: str, text: str) -> bool:
    with _limited(pattern, text) as limits:
        return bool(regex.search(pattern, text, **limits))


def find_spans(pattern: str, text: str) -> list[tuple[int, int]]:
    with _limited(pattern, text) as limits:
        return [match.span() for match in regex.finditer(pattern, text, **limits)]


def replaced(pattern: str, replacement: Callable[[Any], str], text: str) -> str:
    with _limited(pattern, text) as limits:
        return str(regex.sub(pattern, replacement, text, **limits))
