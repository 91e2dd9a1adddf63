"""Cells that hold several labels: a list, its text, a multi-hot vector, or labels with a separator."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from branchwise.contract.json import load_json
from branchwise.errors import InputError
from branchwise.rows.columns import get_text
from branchwise.rows.question import QuestionMapping
from branchwise.rows.values import TRUTH, Observations, is_among, label_key, label_text

_MAX_LIST_LENGTH = 100_000
# As numpy prints a list: with no commas.
_NUMPY_ITEM = r"""'[^']*'|"[^"]*"|-?\d+\.?\d*+"""
_AROUND_A_PART = " []{}\"'"
# Any sign but those that usually join the words of one label.
SEPARATOR = re.compile(r"[^\w .'\u2019()\[\]{}\"-]")
_SHAREPOINTS = ";#"
USUAL_SEPARATORS = ",;|#\t\n"

_NEGATED = re.compile(r"(not?|non)\b", re.IGNORECASE)
_USUAL_SEPARATOR = re.compile(f"[{USUAL_SEPARATORS}]")


def _parsed(text: str) -> Any:
    if re.fullmatch(rf"\[\s*+(?:(?>{_NUMPY_ITEM})\s*+)++\]", text):
        return [
            item.strip("'\"") if item[0] in "'\"" else item.rstrip(".")
            for item in re.findall(_NUMPY_ITEM, text)
        ]
    for parse in (load_json, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            parsed = parse(text)
            if isinstance(parsed, set):
                return sorted(parsed, key=str)
            return list(parsed) if isinstance(parsed, tuple) else parsed
    return text


def _unwrapped(value: Any) -> Any:
    """Returns the labels inside a Label Studio answer: several choices, or paths in a taxonomy."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict) and "taxonomy" in value[0]:
        (value,) = value
    if not (isinstance(value, dict) and len(value) == 1):
        return value
    paths = value.get("taxonomy")
    if isinstance(paths, list) and all(isinstance(path, list) for path in paths):
        return [" > ".join(map(get_text, path)) for path in paths]
    return value.get("choices", value)


def listed(value: Any) -> list[Any] | None:
    """Returns the items of a flat list, or of its text as JSON, Python or numpy writes it, or else None."""
    if (
        isinstance(value, str)
        and value.startswith(("[", "{", "('", '("', "()"))
        and len(value) <= _MAX_LIST_LENGTH
    ):
        value = _parsed(value)
    value = _unwrapped(value)
    is_flat = isinstance(value, list) and all(isinstance(item, str | int | float | None) for item in value)
    return value if is_flat else None


def as_vector(items: Sequence[Any]) -> list[bool] | None:
    keys = [label_key(get_text(item)) for item in items]
    is_vector = len(keys) > 1 and set(keys) <= {"0", "1", "true", "false"}
    return [TRUTH[key] for key in keys] if is_vector else None


def split_tags(text: str, separator: str) -> list[str]:
    is_wrapped = text.startswith(("[", "{")) and text.endswith(("]", "}"))
    parts = (part.strip(_AROUND_A_PART if is_wrapped else None) for part in text.split(separator))
    return list(filter(None, parts))


def split_label(label: str) -> list[str]:
    """Returns the pieces of a label, as parted by any sign."""
    return list(filter(None, (piece.strip(f"{_AROUND_A_PART}()") for piece in SEPARATOR.split(label))))


def find_separator(labels: Mapping[str, int]) -> str | None:
    """Returns the sign that joins several labels in a cell, given how often each of a column's values occurs.

    The parts of a name such as `card/lost` keep their places.
    Tags also occur alone, in other places, or with several others.
    """
    signs = Counter(sign for label in labels for sign in set(SEPARATOR.findall(label)))
    candidates = [_SHAREPOINTS, *dict(signs.most_common(8)), " and ", " "]
    return next((sign for sign in candidates if _joins(labels, sign)), None)


def _joins(labels: Mapping[str, int], sign: str) -> bool:
    split = {label: list(map(label_key, split_tags(label, sign))) for label in labels}
    joined = {label: parts for label, parts in split.items() if len(parts) > 1}
    alone = {parts[0] for parts in split.values() if len(parts) == 1}
    positions = defaultdict(set)
    company = Counter(part for parts in joined.values() for part in parts)
    for parts in joined.values():
        for position, part in enumerate(parts):
            positions[part].add(position)

    def is_of_tags(parts: Sequence[str]) -> bool:
        if sign[0] == " ":
            return alone.issuperset(parts)
        if sign[0] in USUAL_SEPARATORS and all(company[part] > 1 for part in parts):  # as in `login;urgent`
            return True
        free = sum(part in alone or len(positions[part]) > 1 for part in parts)
        return free >= (1 if sign[0] in ";|" else 2)

    tagged = sum(labels[label] for label, parts in joined.items() if is_of_tags(parts))
    return bool(joined) and 2 * tagged >= sum(labels[label] for label in joined)


class Positives:
    """Tells whether a cell holds one of a Noul's `positive` labels."""

    def __init__(self, mapping: QuestionMapping, observations: Observations) -> None:
        self._positive = mapping.positive or []
        self._tags = mapping.tags or []
        self._separator = mapping.label_separator
        self._observations = observations
        self._renamed = {label_key(old): new for old, new in (mapping.label_map or {}).items()}
        self._named = set(map(label_key, self._tags or self._positive))

    def has_one(self, value: Any, column: str) -> bool:
        if isinstance(value, str) and label_key(value) in self._renamed:
            is_yes = self._any([value])
        else:
            is_yes = self._holds_one(value, column)
        self._observations.add(("yes" if is_yes else "no", column))
        return is_yes

    def _holds_one(self, value: Any, column: str) -> bool:
        items = listed(value)
        if items is None:
            text = label_text(value, column)
            parts = split_tags(text, self._separator) if self._separator else []
            if self._any([text, *parts]):
                return True
            return any(self._hides_one(part, column) for part in parts or [text])
        if isinstance(value, str) and self._any([value]):
            return True
        return self._any(label_text(tag, column) for tag in self._read_tags(items, column))

    def _any(self, labels: Iterable[str]) -> bool:
        return any(is_among(self._renamed.get(label_key(label), label), self._positive) for label in labels)

    def _hides_one(self, label: str, column: str) -> bool:
        """Whether a label that is not positive has a positive part. Where in doubt, the user is told."""
        if label_key(label) in self._named:
            return False
        pieces = split_label(label)
        if self._tags and self._named.issuperset(map(label_key, pieces)):  # joined by another sign
            return self._any(pieces)
        parts = _USUAL_SEPARATOR.split(label)
        if not self._separator and len(parts) > 1 and self._any(part.strip() for part in [*pieces, *parts]):
            raise InputError(
                f"column {column!r} holds {label!r}, which may be one label or several. Set the question's "
                "`label_separator`, or rename that label with `label_map`."
            )
        if self._any([*pieces, *label.split()]) and not _NEGATED.match(label):
            self._observations.add(("positive inside a label", column))
        return False

    def _read_tags(self, items: list[Any], column: str) -> list[Any]:
        """Returns a list's tags. Zeros and ones are a multi-hot vector, unless tags may be so named."""
        vector = as_vector(items)
        tags = self._tags
        are_numbered = not {"0", "1", "true", "false"}.isdisjoint([*self._named, *self._renamed])
        if vector is None or (are_numbered and len(set(vector)) == len(vector)):
            return items
        if len(vector) != len(tags):
            raise InputError(
                f"column {column!r} holds a vector of {len(vector)} zeros and ones. Name what each stands "
                "for in the question's `tags`, in order."
            )
        return [tag for tag, is_set in zip(tags, vector, strict=True) if is_set]
