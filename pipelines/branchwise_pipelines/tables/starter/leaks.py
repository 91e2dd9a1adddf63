"""Columns that give a label away, so that a model that read them would learn nothing else."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from branchwise.model.columns import find_columns, split_state
from branchwise_pipelines.tables.starter import names
from branchwise_pipelines.tables.starter.column import Column
from branchwise_pipelines.tables.subheaders import holds_words

# Of the agreement beyond chance. A few rows may be mislabelled, or share a value such as "Other".
_MIN_KAPPA = 0.8
_MIN_ROWS = 6
_MAX_DECIMAL_CODES = 50
_MIN_AMOUNTS = 20
_MAX_CHANCE = 1e-4
# A menu of sentences, unlike a set of passages, has short items that many rows pick.
_MAX_ITEM_LENGTH = 150
_MIN_ROWS_AN_ITEM = 4


def _agreement(groups: Iterable[list[str]]) -> float:
    """Returns the chance that a row has the same label as another row of its group."""
    agreeing = rows = 0.0
    for group in groups:
        agreeing += sum(count * (count - 1) for count in Counter(group).values()) / (len(group) - 1)
        rows += len(group)
    return agreeing / rows


def _predicts(pairs: list[tuple[str, str]]) -> bool:
    """Whether most values recur, and with the same label. A value that occurs once predicts nothing."""
    by_value = defaultdict(list)
    for value, answer in pairs:
        by_value[value].append(answer)
    groups = [group for group in by_value.values() if len(group) > 1]
    answers = [answer for group in groups for answer in group]
    if len(answers) < max(_MIN_ROWS, len(pairs) / 2):
        return False
    chance = _agreement([answers])
    return _agreement(groups) - chance > _MIN_KAPPA * (1 - chance)


def _quotes(pairs: list[tuple[str, str]]) -> bool:
    """Whether nearly every value holds its row's label, and not another row's."""

    def holds(value: str, answer: str) -> bool:
        return len(answer) > 2 and holds_words(value, answer)

    answers = list(dict.fromkeys(answer for _, answer in pairs))
    if len(answers) < 2:
        return False
    following = dict(zip(answers, [*answers[1:], answers[0]], strict=True))
    telling = sum(holds(value, answer) and not holds(value, following[answer]) for value, answer in pairs)
    return telling >= 0.95 * len(pairs)


def _is_filled_for_one_answer(pairs: list[tuple[str, str]], label: Column) -> bool:
    ((answer, count),) = Counter(answer for _, answer in pairs).most_common(1)
    share = sum(other == answer for other in label.cells.values()) / len(label.cells)
    return count >= 0.95 * len(pairs) and share < 0.8 and share**count < _MAX_CHANCE


def _is_by_period(pairs: list[tuple[str, str]]) -> bool:
    """Whether the answers' rows were collected one after the other, which says nothing of later rows."""
    states = [{"date": value} for value, _ in pairs]
    kinds = find_columns(states)
    periods = (f"{split_state(state, kinds)[1].get('date:time', 0):.1f}" for state in states)
    return _predicts(list(zip(periods, (answer for _, answer in pairs), strict=True)))


def gives_away(column: Column, label: Column) -> bool:
    """Whether the column is the label's code, its sub-category or a note on it. What people wrote is not."""
    pairs = [(value, label.cells[row]) for row, value in column.cells.items() if row in label.cells]
    if len(pairs) < _MIN_ROWS:
        return False
    has_decimals = any(re.fullmatch(r"-?\d+\.\d+", value) for value, _ in pairs)
    if column.is_dated and not column.is_prose:
        return _is_by_period(pairs) or _quotes(pairs) or _is_filled_for_one_answer(pairs, label)
    is_an_amount = (
        column.is_numeric
        and len(column.labels) > max(_MIN_AMOUNTS, 5 * len(label.labels))
        and not column.suggests(names.SERIALS | names.UNORDERED | set(label.words))
    )
    if is_an_amount or (has_decimals and len(column.labels) > _MAX_DECIMAL_CODES):
        return _is_filled_for_one_answer(pairs, label)  # an amount such as a price may recur, and is no code
    if not column.is_prose:
        return _predicts(pairs) or _quotes(pairs) or _is_filled_for_one_answer(pairs, label)
    # A text may well recur, as a thread's subject does, but not as one text for each answer.
    values = {value for value, _ in pairs}
    is_one_each = len(values) <= len({answer for _, answer in pairs})
    is_named_for_it = column.suggests(set(label.words) - names.TEXT | {"sub", "subcategory"})
    is_a_menu = (
        len(pairs) >= _MIN_ROWS_AN_ITEM * len(values)
        and column.characters <= _MAX_ITEM_LENGTH * column.filled
        and not column.suggests(names.TEXT)
    )
    return (is_one_each or is_named_for_it or is_a_menu) and _predicts(pairs)
