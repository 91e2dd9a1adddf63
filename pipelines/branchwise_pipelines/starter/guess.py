"""Which columns are the state, which are labels, and what question each label answers."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from branchwise.contract.requests import MAX_LEVELS, MAX_OPTIONS
from branchwise.errors import InputError
from branchwise_pipelines.columns import find
from branchwise_pipelines.mapping.values import TRUTH
from branchwise_pipelines.starter import names
from branchwise_pipelines.starter.profile import Column

MOST_QUESTIONS = 8
# Characters. A shorter column is more often a name or a tag than a text.
LONG_ENOUGH = 25
BINS = 5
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
    found = []
    for name in dict.fromkeys(chosen):
        own, rest = find(name, tuple(by_name))
        if rest:
            raise InputError(f"{name!r} lies inside {own!r}, deeper than init looks. Name it in the recipe.")
        if not by_name[own].filled:
            raise InputError(f"column {name!r} is empty. If it holds formulas, open and save the workbook.")
        found.append(by_name[own])
    return found


def _is_dates(column: Column) -> bool:
    return all(re.match(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b|\d{4}-\d\d-\d\d", key) for key in column.labels)


def text_columns(columns: Sequence[Column], chosen: Sequence[str], labels: Sequence[str]) -> list[Column]:
    if chosen:
        return _named(columns, chosen)
    taken = _named(columns, labels)
    free = [c for c in columns if c.filled and c not in taken and not (names.is_id(c.name) or _is_dates(c))]
    worded = [column for column in free if column.worded > column.filled / 2 or column.lists == column.filled]
    # A text that repeats as a label does may be the label in words.
    unsuspected = [
        column
        for column in worded
        if not (column.repeats or _suggests(column, names.AFTERWARDS | names.LABEL))
        and (_suggests(column, names.TEXT) or not _suggests(column, names.CONTEXT))
    ]
    long_enough = min(LONG_ENOUGH, max((c.characters / c.filled for c in unsuspected), default=0))
    texts = [c for c in unsuspected if _suggests(c, names.TEXT) or c.characters / c.filled >= long_enough]
    texts = (
        texts
        or sorted(worded or [c for c in free if _suggests(c, names.TEXT)], key=lambda c: -c.characters)[:1]
    )
    if not texts:
        raise InputError(
            f"none of {[column.name for column in columns]} looks like text. Name it with --text."
        )
    return texts


def label_columns(columns: Sequence[Column], chosen: Sequence[str], texts: Sequence[Column]) -> list[Column]:
    if chosen:
        for column in _named(columns, chosen):
            if column in texts:
                raise InputError(f"column {column.name!r} cannot be both the text and a label.")
        return _named(columns, chosen)
    possible = [
        column
        for column in columns
        if 1 < len(column.labels) <= MAX_OPTIONS
        and not (column in texts or column.lists or names.is_id(column.name) or _is_dates(column))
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


def _bins(column: Column) -> dict[str, list[Any]]:
    amounts = sorted(column.labels.elements(), key=float)
    above_least = [amount for amount in amounts if float(amount) > float(amounts[0])]
    cuts = (max(amounts[len(amounts) * n // BINS], above_least[0], key=float) for n in range(1, BINS))
    edges = list({float(cut): cut for cut in cuts}.values())
    levels = [
        f"under {edges[0]}",
        *(f"{low} to under {high}" for low, high in pairwise(edges)),
        f"{edges[-1]} or more",
    ]
    return {"criteria": levels, "bins": list(map(float, edges))}


def question_for(column: Column) -> Guess:
    keys, spoken = set(column.labels), " ".join(names.words_in(column.name)) or column.name
    if re.fullmatch(r"column ?\d+", spoken):
        spoken = "label"
    asked = {"instructions": column.name if column.name.endswith("?") else f"What is the {spoken}?"}
    is_unordered = _suggests(column, names.UNORDERED) and not _suggests(column, names.ORDERED)
    are_amounts = len(keys) > MAX_LEVELS and all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", key) for key in keys)
    if are_amounts and not is_unordered:
        return Guess(
            {"type": "score", **asked, **_bins(column)}, "its values are amounts, cut into even parts"
        )
    if not 1 < len(keys) <= MAX_OPTIONS:
        raise InputError(
            f"column {column.name!r} has {'one value' if len(keys) < 2 else 'too many values'}, and a "
            f"question has 2 to {MAX_OPTIONS} answers. For amounts, write a recipe with `bins`."
        )
    if keys <= set(TRUTH) and len({TRUTH[key] for key in keys}) == 2:
        return Guess(
            {"type": "noul", "instructions": f"Does this apply: {spoken}?"}, "its values are yes or no"
        )
    if 2 < len(keys) <= MAX_LEVELS:
        if all(re.fullmatch(r"-?(0|[1-9]\d?)", key) for key in keys) and not is_unordered:
            levels = sorted(keys, key=int)
            return Guess({"type": "score", **asked, "criteria": levels}, "its values are a few small numbers")
        for scale in (listed.split(", ") for listed in _SCALES):
            if keys <= set(scale):
                levels = [column.spellings[key] for key in scale if key in keys]
                return Guess({"type": "score", **asked, "criteria": levels}, "its values are a known scale")
    examples = ", ".join(repr(column.spellings[key][:30]) for key, _ in column.labels.most_common(3))
    return Guess({"type": "choice", **asked}, f"its {len(keys)} values, such as {examples}, are the options")
