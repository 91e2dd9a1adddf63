"""A state as a row of words and whole values, any of which can be left out."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from branchwise.contract.answers import Wire
from branchwise.contract.json import as_text
from branchwise.contract.patterns import find_spans
from branchwise.contract.wrappers import find_inputs
from branchwise.model.spec import ModelSpec

# In a script without spaces, a word is about two characters.
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]{{1,40}}")
_SENTENCE_END = re.compile(r"""[.!?\u3002\uff01\uff1f]['")\]\u201d\u2019]*\s*\Z|\n""")
_GONE: Any = object()

KeyPath = tuple[str | int, ...]


class Part(NamedTuple):
    """A word of the text at `path`, or the whole value there."""

    path: KeyPath
    value: Any
    start: int | None = None
    end: int | None = None


def _find_words(text: str, redacted: Iterable[str]) -> list[tuple[int, int]]:
    """What a pattern redacts is one word, or the model would read what was left of it."""
    spans = [word.span() for word in _WORD.finditer(text)]
    spans += [span for pattern in redacted for span in find_spans(pattern, text) if span[0] < span[1]]
    words: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if words and start < words[-1][1]:
            words[-1] = words[-1][0], max(end, words[-1][1])
        else:
            words.append((start, end))
    return words


def _list_parts(value: Any, path: KeyPath, spec: ModelSpec) -> Iterator[Part]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _list_parts(inner, (*path, key), spec)
    elif isinstance(value, str) and not (len(path) == 1 and path[0] in spec.columns):
        yield from (Part(path, value, *word) for word in _find_words(value, spec.redact.values()))
    elif value is not None and value != "":
        yield Part(path, value)


def _join_words(parts: Iterable[Part]) -> Any:
    """Returns what is left of one value. Each word keeps the space before it, and so its line."""
    first, *others = parts
    if first.start is None:
        return first.value
    text = first.value
    pieces = [text[first.start : first.end]]
    for before, word in pairwise([first, *others]):
        assert word.start is not None
        start = word.start
        while start > (before.end or 0) and text[start - 1].isspace():
            start -= 1
        pieces.append(text[start : word.end])
    return "".join(pieces)


def _replace(value: Any, path: KeyPath, changed: dict[KeyPath, Any]) -> Any:
    if not (value and isinstance(value, dict | list)):
        return changed.get(path, value)
    fields = value.items() if isinstance(value, dict) else enumerate(value)
    left = {key: own for key, inner in fields if (own := _replace(inner, (*path, key), changed)) is not _GONE}
    return (left if isinstance(value, dict) else list(left.values())) or _GONE


class Parts:
    """A state's parts, in order. A run of them is a `range` of their numbers."""

    def __init__(self, state: Any, spec: ModelSpec) -> None:
        """Takes the caller's own state. A client's wrapper around it is no part, and is in no variant."""
        self._state = spec.unwrap(state)
        self._root = find_inputs(state, self._state)
        self._parts = list(_list_parts(self._state, (), spec))
        self._emptied = dict.fromkeys((part.path for part in self._parts), _GONE)

    def __len__(self) -> int:
        return len(self._parts)

    def keep(self, runs: Iterable[range]) -> Any:
        """Returns the state with only those runs, which are in order. An emptied field is left out."""
        kept = (part for run in runs for part in self._parts[run.start : run.stop])
        left = {path: _join_words(own) for path, own in groupby(kept, attrgetter("path"))}
        state = _replace(self._state, (), self._emptied | left)
        return type(self._state)() if state is _GONE else state

    def list_fields(self, run: range | None = None) -> list[range]:
        """Returns the run of each text or whole value."""
        return self._split(run or range(len(self)), [])

    def list_sentences(self) -> list[range]:
        ends = [
            number
            for number, (part, following) in enumerate(pairwise(self._parts), 1)
            if part.start is not None
            and part.path == following.path
            and _SENTENCE_END.search(part.value, part.start, following.start or 0)
        ]
        return self._split(range(len(self)), ends)

    def describe(self, run: range) -> Wire:
        """Returns where a run within one field is, with the keys of `Span`."""
        first, last = self._parts[run[0]], self._parts[run[-1]]
        where = {"path": path} if (path := [*self._root, *first.path]) else {}
        if first.start is None:
            return where | {"text": as_text(first.value)}
        return where | {"text": first.value[first.start : last.end], "start": first.start, "end": last.end}

    def _split(self, run: range, ends: list[int]) -> list[range]:
        """Splits a run at those ends, and wherever a new field begins."""
        fields = (number for number in run[1:] if self._parts[number].path != self._parts[number - 1].path)
        return [range(*bounds) for bounds in pairwise(sorted({run.start, *ends, *fields, run.stop}))]
