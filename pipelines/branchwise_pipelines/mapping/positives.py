"""Whether a cell has one of the labels that make a Noul's answer yes."""

import re
from collections.abc import Iterable
from typing import Any

from branchwise.errors import InputError
from branchwise_pipelines.mapping.clues import Clues
from branchwise_pipelines.mapping.filters import is_among
from branchwise_pipelines.mapping.tags import USUAL_SEPARATORS, as_vector, listed, parts_of, pieces_of
from branchwise_pipelines.mapping.values import label_key, label_text
from branchwise_pipelines.question import QuestionMapping

_NEGATED = re.compile(r"(not?|non)\b", re.IGNORECASE)
_USUAL_SEPARATOR = re.compile(f"[{USUAL_SEPARATORS}]")


class Positives:
    def __init__(self, mapping: QuestionMapping, clues: Clues) -> None:
        self._positive, self._tags = mapping.positive or [], mapping.tags or []
        self._separator, self._clues = mapping.label_separator, clues
        self._renamed = {label_key(old): new for old, new in (mapping.label_map or {}).items()}
        self._named = set(map(label_key, self._tags or self._positive))

    def has_one(self, value: Any, column: str) -> bool:
        if isinstance(value, str) and label_key(value) in self._renamed:
            is_yes = self._any([value])
        elif (items := listed(value)) is not None:
            is_yes = self._any([value] if isinstance(value, str) else []) or self._any(
                label_text(tag, column) for tag in self._tags_in(items, column)
            )
        else:
            text = label_text(value, column)
            parts = parts_of(text, self._separator) if self._separator else []
            is_yes = self._any([text, *parts]) or any(self._hides_one(p, column) for p in parts or [text])
        self._clues.add(("yes" if is_yes else "no", column))
        return is_yes

    def _any(self, labels: Iterable[str]) -> bool:
        return any(is_among(self._renamed.get(label_key(label), label), self._positive) for label in labels)

    def _hides_one(self, label: str, column: str) -> bool:
        """Of a label that is not positive as a whole. Where its parts leave doubt, the user is told."""
        if label_key(label) in self._named:
            return False
        pieces = pieces_of(label)
        if self._tags and self._named.issuperset(map(label_key, pieces)):  # joined by another sign
            return self._any(pieces)
        parts = _USUAL_SEPARATOR.split(label)
        if not self._separator and len(parts) > 1 and self._any(part.strip() for part in [*pieces, *parts]):
            raise InputError(
                f"column {column!r} holds {label!r}, which may be one label or several. Set the question's "
                "`label_separator`, or rename that label with `label_map`."
            )
        if self._any([*pieces, *label.split()]) and not _NEGATED.match(label):
            self._clues.add(("positive inside a label", column))
        return False

    def _tags_in(self, items: list[Any], column: str) -> list[Any]:
        """A list of zeros and ones is a multi-hot vector, unless it may be of tags that are so named."""
        vector, tags = as_vector(items), self._tags
        are_numbered = not {"0", "1", "true", "false"}.isdisjoint([*self._named, *self._renamed])
        if vector is None or (are_numbered and len(set(vector)) == len(vector)):
            return items
        if len(vector) != len(tags):
            raise InputError(
                f"column {column!r} holds a vector of {len(vector)} zeros and ones. Name what each stands "
                "for in the question's `tags`, in order."
            )
        return [tag for tag, is_set in zip(tags, vector, strict=True) if is_set]
