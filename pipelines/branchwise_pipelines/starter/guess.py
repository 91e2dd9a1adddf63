"""Which columns are the state, which are labels, and what question each label answers."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from branchwise.contract.requests import MAX_LEVELS, MAX_OPTIONS
from branchwise.errors import InputError
from branchwise_pipelines.columns import find
from branchwise_pipelines.mapping.values import TRUTH
from branchwise_pipelines.starter import names
from branchwise_pipelines.starter.profile import Column

MOST_QUESTIONS = 8
_SCALES = (
    "none, lowest, very low, low, normal, medium, moderate, high, very high, highest, urgent, critical",
    "trivial, minor, moderate, major, critical, blocker",
    "very negative, negative, neutral, positive, very positive",
    "terrible, very poor, poor, bad, fair, average, good, very good, great, excellent",
    "strongly disagree, disagree, neutral, agree, strongly agree",
    "very dissatisfied, dissatisfied, neutral, satisfied, very satisfied",
    "small, medium, large",
    "easy, medium, hard",
)


class Guess(NamedTuple):
    settings: dict[str, Any]
    reason: str


def _suggests(column: Column, words: set[str]) -> bool:
    return not words.isdisjoint(names.words_in(column.name))


def _named(columns: Sequence[Column], chosen: Sequence[str]) -> list[Column]:
    by_name = {column.name: column for column in columns}
    return [by_name[find(name, tuple(by_name))[0]] for name in dict.fromkeys(chosen)]


def _is_dates(column: Column) -> bool:
    return all(re.match(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b|\d{4}-\d\d-\d\d", key) for key in column.labels)


def text_columns(columns: Sequence[Column], chosen: Sequence[str], labels: Sequence[str]) -> list[Column]:
    if chosen:
        return _named(columns, chosen)
    free = [
        c
        for c in columns
        if c not in _named(columns, labels) and not names.is_id(c.name) and not _is_dates(c)
    ]
    worded = [column for column in free if column.worded > column.filled / 2 or column.lists == column.filled]
    varied = [column for column in worded if not column.repeats or _suggests(column, names.TEXT)]
    unsuspected = [
        column
        for column in varied
        if not _suggests(column, names.CONTEXT | names.AFTERWARDS | names.LABEL)
        or _suggests(column, names.TEXT)
    ]
    # A text that is called one leads, unless it is as short and repetitive as a label while another is not.
    longest = max((column.characters / column.filled for column in unsuspected), default=0)
    texts = [
        column
        for column in unsuspected
        if (_suggests(column, names.TEXT) and not column.repeats)
        or column.characters / column.filled >= min(longest, 25)
    ]
    texts = (
        texts
        or sorted(worded or [c for c in free if _suggests(c, names.TEXT)], key=lambda c: -c.characters)[:1]
    )
    if not texts:
        raise InputError(
            f"none of {[column.name for column in columns]} looks like text. Name it with --text."
        )
    return texts


def label_columns(columns: Sequence[Column], chosen: Sequence[str]) -> list[Column]:
    if chosen:
        return _named(columns, chosen)
    possible = [
        column
        for column in columns
        if 1 < len(column.labels) <= MAX_OPTIONS
        and not (column.lists or names.is_id(column.name) or _is_dates(column))
    ]
    called = [
        c
        for c in possible
        if names.LABEL.intersection(names.words_in(c.name)[-1:]) and len(c.labels) < c.filled
    ]
    hinted = names.ORDERED | names.UNORDERED
    repeating = [
        column
        for column in possible
        if (_suggests(column, hinted) and len(column.labels) < column.filled)
        or (column.repeats and not _is_a_measure(column))
    ]
    labels = (
        called
        or [c for c in repeating if not _suggests(c, names.CONTEXT) or _suggests(c, hinted)]
        or repeating
    )
    if not labels:
        raise InputError(
            f"beside the text, no column has between 2 and {MAX_OPTIONS} values that repeat, as labels do. "
            "Name the label with --label."
        )
    return labels[:MOST_QUESTIONS]


def _is_a_measure(column: Column) -> bool:
    return len(column.labels) > MAX_LEVELS and all(re.fullmatch(r"-?[\d.,]+", key) for key in column.labels)


def question_for(column: Column) -> Guess:
    keys, spoken = set(column.labels), " ".join(names.words_in(column.name)) or column.name
    if re.fullmatch(r"column ?\d+", spoken):
        spoken = "label"
    if not 1 < len(keys) <= MAX_OPTIONS:
        raise InputError(
            f"column {column.name!r} has {'one value' if len(keys) < 2 else 'too many values'}, and a "
            f"question has 2 to {MAX_OPTIONS} answers. For amounts, write a recipe with `bins`."
        )
    if keys <= set(TRUTH) and len({TRUTH[key] for key in keys}) == 2:
        return Guess(
            {"type": "noul", "instructions": f"Does this apply: {spoken}?"}, "its values are yes or no"
        )
    asked = {"instructions": column.name if column.name.endswith("?") else f"What is the {spoken}?"}
    if 2 < len(keys) <= MAX_LEVELS:
        is_unordered = _suggests(column, names.UNORDERED) and not _suggests(column, names.ORDERED)
        if all(re.fullmatch(r"-?(0|[1-9]\d?)", key) for key in keys) and not is_unordered:
            levels = sorted(keys, key=int)
            return Guess({"type": "score", **asked, "criteria": levels}, "its values are a few small numbers")
        for scale in (listed.split(", ") for listed in _SCALES):
            if keys <= set(scale):
                levels = [column.spellings[key] for key in scale if key in keys]
                return Guess({"type": "score", **asked, "criteria": levels}, "its values are a known scale")
    examples = ", ".join(repr(column.spellings[key][:30]) for key, _ in column.labels.most_common(3))
    return Guess({"type": "choice", **asked}, f"its {len(keys)} values, such as {examples}, are the options")
