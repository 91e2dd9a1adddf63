"""Which columns are amounts, categories and dates that a model may read."""

import re

import regex

from branchwise_pipelines.tables.starter import names
from branchwise_pipelines.tables.starter.column import Column

# In characters. Longer values are more than a name, an address or a category.
_MAX_NAME = 40
_LOWER_CASE_WORD = regex.compile(r"\s\p{Ll}|\p{Lo}")


def is_writing(column: Column) -> bool:
    """Whether a column of words holds what someone wrote, and not names or categories."""
    if column.is_prose or column.characters > _MAX_NAME * column.filled:
        return True
    if column.repeats and all(len(key.split()) <= 3 for key in column.labels):
        return False
    return sum(bool(_LOWER_CASE_WORD.search(text)) for text in column.excerpts) > len(column.excerpts) / 2


def _identifies_rows(column: Column) -> bool:
    values = list(column.cells.values())
    distinct = set(values)
    if not all(re.fullmatch(r"[-+$€£]?[\d.,]*\d ?%?|\W|n/?a|nan|null", value) for value in distinct):
        is_a_code = sum(bool(re.search(r"\d", value)) for value in distinct) > len(distinct) / 2
        return is_a_code and len(distinct) > max(10, len(values) / 2)
    if len(distinct) < len(values) or not all(re.fullmatch(r"[0-9]{1,30}", value) for value in distinct):
        return False
    numbers = list(map(int, values))
    is_a_serial = max(numbers) - min(numbers) < 2 * column.filled
    return is_a_serial or column.ends_in(names.SERIALS)


def is_feature(column: Column) -> bool:
    """Whether a column may tell something about a row, and is known before the decision."""
    is_about_the_file = column.suggests({"split", "fold", "unnamed"}) or column.name.startswith("_")
    return not (
        column.is_in_a_list
        or column.has_objects
        or len(column.labels) < 2
        or is_about_the_file
        or column.suggests(names.AFTERWARDS | names.HANDLING | {"label", "target"})
        or column.ends_in(names.IDS)
        or names.are_people(column.name, list(column.cells.values()))
        or names.is_progress(column.name, set(column.labels))
        or (not column.is_dated and (names.are_bookkeeping(set(column.labels)) or _identifies_rows(column)))
    )
