"""The question that a column of labels answers."""

import re
from itertools import pairwise
from typing import Any, NamedTuple

from branchwise.contract.requests import MAX_LEVELS, MAX_OPTIONS
from branchwise.errors import InputError
from branchwise.rows.columns import split_words
from branchwise.rows.question import TAG
from branchwise.rows.values import TRUTH
from branchwise_pipelines.tables.starter import names
from branchwise_pipelines.tables.starter.column import Column, Tags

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
    """The keys of a question that was guessed from a column, and the reason for its type."""

    settings: dict[str, Any]
    reason: str


def _for_tags(column: Column, tags: Tags) -> Guess:
    settings: dict[str, Any] = {"type": "noul", "instructions": f"Is it about {TAG}?", "tags": tags.names}
    if tags.is_vector:
        return Guess(settings, "its values are multi-hot vectors. Give the `tags` their real names, in order")
    if tags.separator:
        settings["label_separator"] = tags.separator
    if column.class_names:
        settings |= {"tags": column.class_names, "label_map": _by_position(column.class_names)}
    empty = f". Its {column.empty_lists:,} empty lists mean no to all" if column.empty_lists else ""
    return Guess(settings, f"a cell holds several labels, so each tag gets a yes or no{empty}")


def _by_position(classes: list[str]) -> dict[str, str]:
    return {str(position): name for position, name in enumerate(classes)}


def _bins(column: Column) -> dict[str, list[Any]]:
    amounts = sorted(column.labels.elements(), key=float)
    above_least = [amount for amount in amounts if float(amount) > float(amounts[0])]
    bounds = (max(amounts[len(amounts) * part // BINS], above_least[0], key=float) for part in range(1, BINS))
    edges = list({float(bound): bound for bound in bounds}.values())
    levels = [
        f"under {edges[0]}",
        *(f"{low} to under {high}" for low, high in pairwise(edges)),
        f"{edges[-1]} or more",
    ]
    return {"criteria": levels, "bins": list(map(float, edges))}


def guess_question(column: Column) -> Guess:
    if column.tags:
        return _for_tags(column, column.tags)
    if column.has_objects:
        raise InputError(
            f"column {column.name!r} holds objects or lists of lists. Give --label a path into it."
        )
    if column.has_several_in_a_cell:
        raise InputError(
            f"column {column.name!r} holds lists, but not of up to {MAX_OPTIONS} tags that recur. To take "
            f"one item of each, give --label {column.name}.0"
        )
    keys = set(column.labels)
    if column.marks_gaps_with_minus_one:
        keys.discard("-1")
    spoken = " ".join(split_words(column.title)) or column.name
    if re.fullmatch(r"column ?\d+", spoken):
        spoken = " ".join(split_words(column.wording)) or "label"
    usual = column.name if column.name.endswith("?") else f"What is the {spoken}?"
    asked = {"instructions": column.question or usual}
    if column.class_names:
        settings = {"type": "choice", **asked, "label_map": _by_position(column.class_names)}
        return Guess(settings, "the file names its classes")
    is_unordered = column.suggests(names.UNORDERED) and not column.suggests(names.ORDERED)
    are_amounts = len(keys) > MAX_LEVELS and all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", key) for key in keys)
    if are_amounts and not is_unordered:
        return Guess(
            {"type": "score", **asked, **_bins(column)}, "its values are amounts, split into even parts"
        )
    if not 1 < len(keys) <= MAX_OPTIONS:
        raise InputError(
            f"column {column.name!r} has {'one value' if len(keys) < 2 else 'too many values'}, and a "
            f"question has 2 to {MAX_OPTIONS} answers. For amounts, write a recipe with `bins`."
        )
    if keys <= set(TRUTH) and len({TRUTH[key] for key in keys}) == 2:
        instructions = column.question or f"Does this apply: {spoken}?"
        return Guess({"type": "noul", "instructions": instructions}, "its values are yes or no")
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
