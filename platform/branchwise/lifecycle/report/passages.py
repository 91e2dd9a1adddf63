"""A state as the report quotes it, with the spans that explain an answer marked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from branchwise.contract.answers import Wire
from branchwise.contract.json import as_text
from branchwise.lifecycle.report.questions import excerpt

CONTEXT_CHARACTERS = 200

Piece = tuple[str, float | None]
"""Some text, and its span's effect if it is marked."""


@dataclass(frozen=True)
class Passage:
    """A text state, or one value of a JSON state."""

    path: str
    pieces: list[Piece]


def _shorten(text: str, follows_span: bool, precedes_span: bool) -> str:
    head, tail = CONTEXT_CHARACTERS * follows_span, CONTEXT_CHARACTERS * precedes_span
    return text if len(text) <= head + tail else f"{text[:head]} … {text[len(text) - tail :]}"


def _split(text: str, spans: Sequence[Wire]) -> list[Piece]:
    pieces: list[Piece] = []
    done = 0
    for span in sorted(spans, key=lambda span: span.get("start", 0)):
        start, end = max(done, span.get("start", 0)), span.get("end", len(text))
        if end > start:
            pieces.append((_shorten(text[done:start], bool(pieces), True), None))
            pieces.append((excerpt(text[start:end]), span["effect"]))
            done = end
    return [*pieces, (_shorten(text[done:], True, False), None)]


def mark_spans(state: Any, spans: Sequence[Wire]) -> list[Passage]:
    """`spans` is an answer's `x_explanation`. Text that is far from every span is left out."""
    by_path: dict[tuple[str | int, ...], list[Wire]] = {}
    for span in spans:
        by_path.setdefault(tuple(span.get("path") or ()), []).append(span)
    marked = [
        Passage(".".join(map(str, path)), _split(as_text(reduce(getitem, path, state)), own))
        for path, own in by_path.items()
    ]
    return marked if () in by_path else [Passage("", [(excerpt(state), None)]), *marked]
