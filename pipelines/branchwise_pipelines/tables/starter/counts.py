"""Telling a column of whole numbers that counts something from one that rates or names a class."""

import re
from collections import Counter
from collections.abc import Sequence

from branchwise.rows.columns import split_words
from branchwise_pipelines.tables.starter import names
from branchwise_pipelines.tables.starter.column import Column

_MAX_RATING = 10
_PLURAL = re.compile(r"\w{2,}(?<![sui])(?<!ic)s")


def _whole_numbers(column: Column) -> Counter[int] | None:
    if not all(re.fullmatch(r"0|[1-9][0-9]{0,17}", key) for key in column.labels):
        return None
    return Counter({int(key): count for key, count in column.labels.items()})


def _counts_by_itself(column: Column) -> bool:
    numbers = _whole_numbers(column)
    if not numbers or column.question:
        return False
    words = split_words(column.name.rpartition(".")[2])
    if not names.COUNTS.isdisjoint(words[-1:]):
        return True
    if column.suggests(names.ORDERED | names.RATINGS | names.LABEL | names.UNORDERED):
        return False
    if len(words) > 1 and words[0] in names.COUNTS | names.BEFORE_A_COUNT:
        return True
    lowest, highest = min(numbers), max(numbers)
    commonest = numbers.most_common(1)[0][0]
    is_a_rating = lowest > 0 and highest <= _MAX_RATING and numbers[1] < 0.45 * numbers.total()
    if highest < 2 or is_a_rating or set(numbers) == {1, 2}:
        return False
    # Classes are numbered with no gaps, and a count trails off from none.
    first_gap = next(number for number in range(len(numbers) + 1) if number not in numbers)
    tail = sum(count for number, count in numbers.items() if number > first_gap)
    trails_off = commonest < min(2, first_gap) and 0 < tail < numbers.total() / 2
    is_a_scale = highest == _MAX_RATING and commonest > 2
    is_plural = any(map(_PLURAL.fullmatch, split_words(column.name)))
    return trails_off or (is_plural and not is_a_scale)


def find_counts(columns: Sequence[Column]) -> list[Column]:
    """Returns the columns that count. Beside one in the same object, a 0 or 1 is a count too."""
    counts = [column for column in columns if _counts_by_itself(column)]
    objects = {column.name.rpartition(".")[0] for column in counts}
    tallies = {name for name in objects if any(map(_PLURAL.fullmatch, split_words(name)[-1:]))}
    return counts + [
        column
        for column in columns
        if column.name.rpartition(".")[0] in tallies
        and 0 in (_whole_numbers(column) or ())
        and not column.ends_in(names.ORDERED | names.LABEL | names.UNORDERED)
    ]
