"""Replacing whatever matches some patterns by the pattern's name, wherever a record holds text."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from branchwise.contract.hashing import stable_hash
from branchwise.contract.patterns import SlowPatternError, replaced
from branchwise.contract.records import Record, as_outcome
from branchwise.contract.requests import Choice, Noul, Question, Request, Score


class Redactor:
    """Replaces each match of a named pattern by `[name]`, in text, JSON or a whole document."""

    def __init__(self, patterns: Mapping[str, str], never_fails: bool = False) -> None:
        """With `never_fails`, a text that a pattern is too slow to search is hidden whole."""
        self._patterns = {f"[{name}]": pattern for name, pattern in patterns.items()}
        self._never_fails = never_fails

    def text(self, text: str) -> str:
        for marker, pattern in self._patterns.items():
            try:
                text = replaced(pattern, partial(self._replacement, marker), text)
            except SlowPatternError:
                if not self._never_fails:
                    raise
                return marker
        return text

    def _replacement(self, marker: str, match: Any) -> str:
        """Returns the text to put in. A match inside a marker stays, so redacting twice changes nothing."""
        start, end = match.span()
        is_in_a_marker = any(
            other in match.string[max(0, end - len(other)) : start + len(other)] for other in self._patterns
        )
        return str(match[0]) if is_in_a_marker or start == end else marker

    def content(self, value: Any) -> Any:
        if isinstance(value, dict):
            return dict(zip(self._names(list(value)), map(self.content, value.values()), strict=True))
        if isinstance(value, list):
            return [self.content(item) for item in value]
        if value is None or isinstance(value, bool):
            return value
        redacted = self.text(str(value))  # JSON may hold a phone number as a number
        return value if redacted == str(value) else redacted

    def _name(self, name: str) -> str:
        """Redacts a key or an option. The number that an earlier redaction gave it stays."""
        numbered = re.fullmatch(r"(.*)( \(\d{1,3}\))", name)
        if numbered and any(marker in name for marker in self._patterns):
            return self.text(numbered[1]) + numbered[2]
        return self.text(name)

    def _names(self, names: list[str]) -> list[str]:
        """Redacts keys or options, and numbers those that come out alike so that none swallows another."""
        distinct: dict[str, None] = {}
        counts: Counter[str] = Counter()
        for name in map(self._name, names):
            numbered = name
            while numbered in distinct:
                counts[name] += 1
                numbered = f"{name} ({counts[name] + 1})"
            distinct[numbered] = None
        return list(distinct)

    def apply(self, document: Request | Record) -> None:
        if not self._patterns:
            return
        document.state = self.content(document.state)
        for question in document.questions.values():
            self._question(question)
        if isinstance(document, Record):
            document.slices = self.content(document.slices)
            # One marker for every address would make all customers one group.
            if self.content(document.group) != document.group:
                document.group = stable_hash(str(document.group))

    def question(self, asked: Question) -> Question:
        """Returns a redacted copy. If two options would get one name, their order would decide which is
        which, so then the options stay as they are."""
        if not self._patterns:
            return asked
        copy = asked.model_copy(deep=True)
        if isinstance(copy, Choice) and len(set(map(self._name, copy.criteria))) < len(copy.criteria):
            copy.instructions = self.content(copy.instructions)
            copy.criteria = {name: self.content(meaning) for name, meaning in copy.criteria.items()}
        else:
            self._question(copy)
        return copy

    def _question(self, question: Choice | Score | Noul) -> None:
        question.instructions = self.content(question.instructions)
        if isinstance(question, Noul):
            if sides := question.criteria:
                sides.true = self.content(sides.true)
                sides.false = self.content(sides.false)
            return
        before = question.outcomes
        labelled = vars(question)
        question.criteria = self.content(question.criteria)
        if isinstance(question, Choice):
            renamed = dict(zip(before, question.outcomes, strict=True))
            if labelled.get("label") is not None:
                labelled["label"] = renamed[labelled["label"]]
            if feedback := labelled.get("feedback"):
                feedback.action = renamed[as_outcome(feedback.action)]
            if labelled.get("target"):
                labelled["target"] = {renamed[name]: mass for name, mass in labelled["target"].items()}
