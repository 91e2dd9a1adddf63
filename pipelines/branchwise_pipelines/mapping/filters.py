"""A recipe's `where`, on rows and on turns."""

from collections.abc import Mapping, Sequence
from typing import Any

from branchwise.patterns import matches
from branchwise_pipelines.columns import Values, cell, text_of
from branchwise_pipelines.mapping.values import TRUTH, ReadNumber, is_missing, label_key
from branchwise_pipelines.source import Condition


def is_among(text: str, labels: Sequence[str]) -> bool:
    """`true` and `yes` in a recipe stand for every spelling of them, and so do their opposites."""
    key = label_key(text)
    return any(
        key == wanted
        or (wanted in ("true", "false", "yes", "no") and TRUTH.get(key) == TRUTH[wanted])
        or (not wanted and is_missing(text))
        for wanted in map(label_key, labels)
    )


def _holds(condition: Condition, value: Any, column: str, number: ReadNumber) -> bool:
    text, low, high = text_of(value), condition.at_least, condition.at_most
    if condition.one_of and not is_among(text, condition.one_of):
        return False
    if condition.none_of and is_among(text, condition.none_of):
        return False
    if condition.matches and not matches(condition.matches, text):
        return False
    if low is None and high is None:
        return True
    if not text:
        return False
    amount = number(value, column)
    return (low is None or amount >= low) and (high is None or amount <= high)


def passes(values: Values, where: Mapping[str, Condition], number: ReadNumber) -> bool:
    return all(_holds(condition, cell(values, column), column, number) for column, condition in where.items())
