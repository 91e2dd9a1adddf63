"""What a sample of one column holds."""

import re
from array import array
from collections import Counter
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from branchwise.contract.json import walk_texts
from branchwise.contract.requests import MAX_OPTIONS
from branchwise.rows.columns import get_text, split_words, trimmed
from branchwise.rows.values import label_key
from branchwise_pipelines.tables.mapping.tags import (
    as_vector,
    find_separator,
    listed,
    split_label,
    split_tags,
)
from branchwise_pipelines.tables.starter import names
from branchwise_pipelines.tables.starter.nesting import name_path

_MAX_LABEL_LENGTH = 120
_MAX_TAG_LENGTH = 60
_MAX_EXCERPTS = 200
# Columns are compared in the first rows, and then in every so many, since a file may be sorted by label.
_FIRST_COMPARED = 1000
_COMPARED_EVERY = 23
_MAX_WORDS = 4 * MAX_OPTIONS
_SEVERAL_WORDS = re.compile(r"[^\W\d]\S*\s[\W\d]*[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{2}")


class Tags(NamedTuple):
    """The tags of a column whose cells hold several labels, and how a cell writes them."""

    names: list[str]
    counts: list[int]
    separator: str | None = None
    is_vector: bool = False


@dataclass(eq=False)
class Column:
    """Counts of what one column, or one path into the rows, holds in a sample."""

    name: str
    is_in_a_list: bool = False
    characters: int = 0
    longest: int = 0
    worded: int = 0
    """The number of values of several words, or in a script that has no spaces."""
    sentences: int = 0
    """The number of values that end as a sentence does."""
    dated: int = 0
    """The number of values that start with a date."""
    lists: int = 0
    """The number of values that may be the turns of a conversation."""
    has_objects: bool = False
    empty_lists: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    """Each value's count, by `label_key`. It stops growing once they can be neither options nor tags."""
    spellings: dict[str, str] = field(default_factory=dict)
    rows: MutableSequence[int] = field(default_factory=lambda: array("I"))
    """The rows in which it has a value."""
    digest: int = 0
    """A hash that is equal for columns with the same values."""
    labelled_files: set[int] = field(default_factory=set)
    """The files in which it holds anything but -1, which marks a withheld label."""
    class_names: list[str] | None = None
    excerpts: list[str] = field(default_factory=list)
    """The start of some values, from all through the sample."""
    cells: dict[int, str] = field(default_factory=dict)
    """The start of the value in some rows, which are the same for every column."""
    wording: str = ""
    """What a further row of the header calls it, as a survey's export words its question."""
    _words: set[str] = field(default_factory=set)

    def add(self, value: Any, file: int, row: int) -> None:
        items = listed(value)
        if items == []:
            self.empty_lists += 1
            return
        content = items or value
        text = trimmed(get_text(items[0] if items and len(items) == 1 else content))
        texts = list(walk_texts(content))
        self.rows.append(row)
        self.characters += sum(map(len, texts)) or len(text)
        if len(self.excerpts) < _MAX_EXCERPTS or self.filled % 100 == 0:
            self.excerpts.append(" ".join(part[:300] for part in texts[:5]))
        self.longest = max(self.longest, len(text))
        self.worded += any(_SEVERAL_WORDS.search(part[:200]) for part in texts)
        self.sentences += text.endswith(tuple(".?!\u3002\uff1f\uff01"))
        if row < _FIRST_COMPARED or row % _COMPARED_EVERY == 0:
            self.cells[row] = label_key(text[:300])
        self.dated += bool(names.DATE.match(text))
        if items is None and isinstance(value, dict | list):
            self.has_objects = True
        if isinstance(content, list) and all(isinstance(turn, dict | str) for turn in content):
            self.lists += 1
        self.digest = hash((self.digest, text))
        if text not in ("-1", "-1.0"):
            self.labelled_files.add(file)
        if self._is_counted:
            text = text[: 10 * _MAX_LABEL_LENGTH]
            key = label_key(text)
            self.labels[key] += 1
            self.spellings.setdefault(key, text)
            if self.labels[key] == 1:
                self._words.update(split_words(key))

    def lies_inside(self, other: "Column") -> bool:
        return self.name.startswith(f"{other.name}.")

    def suggests(self, words: set[str]) -> bool:
        return not words.isdisjoint(self.words)

    def ends_in(self, words: set[str]) -> bool:
        return not words.isdisjoint(split_words(self.name)[-1:])

    @property
    def words(self) -> list[str]:
        return split_words(self.title)

    @property
    def is_dated(self) -> bool:
        return self.dated > self.filled / 2

    @property
    def is_numeric(self) -> bool:
        return all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in self.cells.values())

    @property
    def is_prose(self) -> bool:
        return self.is_turns or self.suggests(names.TEXT) or self.sentences > self.filled / 2

    @property
    def question(self) -> str | None:
        """The question that the header asks, if it asks one."""
        asked = [text for text in (self.name, self.wording) if text.endswith("?") and len(text.split()) > 2]
        is_a_code = re.fullmatch(r"[A-Za-z]{1,8} ?\d[\w.]*", self.name) and len(self.wording.split()) > 2
        return asked[0] if asked else self.wording if is_a_code or "?" in self.wording else None

    @property
    def filled(self) -> int:
        return len(self.rows)

    @property
    def _is_counted(self) -> bool:
        return len(self.labels) <= MAX_OPTIONS or len(self._words) <= _MAX_WORDS

    @property
    def title(self) -> str:
        return name_path(self.name, self.is_in_a_list)

    @property
    def repeats(self) -> bool:
        """Whether it has few values, most of which occur again, as a label does."""
        is_short = self.longest <= _MAX_LABEL_LENGTH
        return is_short and len(self.labels) <= MAX_OPTIONS and len(self.labels) <= max(2, 0.5 * self.filled)

    @property
    def marks_gaps_with_minus_one(self) -> bool:
        """Whether -1 stands for no label among classes that count from 0, as on Hugging Face."""
        classes = set(self.labels) - {"-1"}
        are_positions = len(classes) > 1 and classes == set(map(str, range(len(classes))))
        is_rare = are_positions and self.labels["-1"] < 0.02 * self.filled
        return "-1" in self.labels and (is_rare or bool(self.class_names))

    @property
    def is_turns(self) -> bool:
        return (
            self.lists == self.filled
            and self.worded > 0
            and not (self.tags or (self.repeats and self.longest < _MAX_TAG_LENGTH))
        )

    @cached_property
    def has_several_in_a_cell(self) -> bool:
        return any(len(listed(text) or ()) > 1 for text in self.spellings.values())

    @cached_property
    def tags(self) -> Tags | None:
        """The column's tags, if its cells hold several labels each."""
        if self.has_objects or not self._is_counted or len(self.labels) < 2:
            return None
        cells = {self.spellings[key]: count for key, count in self.labels.items()}
        parsed = {text: listed(text) for text in cells}
        lists = {text: items for text, items in parsed.items() if items}
        vectors = [as_vector(items) for items in lists.values()]
        lengths = {len(vector or ()) for vector in vectors}
        if len(lists) == len(cells) and None not in vectors and len(lengths) == 1:
            sums = np.dot(list(cells.values()), np.array(vectors, dtype=int)).tolist()
            return Tags([f"tag_{position}" for position in range(len(sums))], sums, is_vector=True)
        separator = None if lists else find_separator(cells)
        if not (lists or separator):
            return None
        counts: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        for text, count in cells.items():
            parts = split_tags(text, separator) if separator else list(map(get_text, lists.get(text, [text])))
            if lists and len(set(parts)) < len(parts):  # votes, or words
                return None
            for part in filter(None, parts):
                counts[label_key(part)] += count
                spellings.setdefault(label_key(part), part)
        tags = set(counts)
        for key in tags:
            pieces = split_label(key)
            if len(pieces) > 1 and tags.issuperset(pieces):  # some rows join their tags by another sign
                del counts[key]
        are_tags = (
            len(counts) <= min(MAX_OPTIONS, 0.75 * counts.total())
            and max(map(len, counts), default=0) <= _MAX_TAG_LENGTH
        )
        keys = sorted(counts)
        return (
            Tags([spellings[key] for key in keys], [counts[key] for key in keys], separator)
            if are_tags
            else None
        )
