"""Labels, numbers and times, however people spell them, and a recipe's `where` on them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import Any, Literal

import dateutil.parser
import dateutil.tz

from branchwise.contract.patterns import matches
from branchwise.errors import InputError
from branchwise.rows.columns import Values, cell, fold, get_text, is_blank, trimmed
from branchwise.rows.source import Condition

ObservationKind = Literal[
    "column",
    "decimal comma",
    "point before three digits",
    "position",
    "lowest level",
    "positive inside a label",
    "quoted rows",
    "yes",
    "no",
]
Observations = set[tuple[ObservationKind, str]]
"""Each is something that was seen, with the column or the line that it was seen in."""

ReadNumber = Callable[[Any, str], float]
"""A function that reads a number, given a value and its column."""

USE_TAGS = "For a yes or no on each of several labels, make it a noul with `tags`."
# With the words that Excel writes in German, French and Spanish.
TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "falsch", "faux", "falso"), False),
}

# What spreadsheets and database dumps write where there is no value.
_MISSING = re.compile(
    r"\\N|#(N/A|N/D|NV|N/B|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!)", re.IGNORECASE
)
_GROUPED = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}


def label_text(value: Any, column: str) -> str:
    """Returns a label as text, so that `NA`, `None` and `01` stay what they are."""
    if isinstance(value, dict | list):
        raise InputError(f"column {column!r} holds a list or an object. A label is one value. {USE_TAGS}")
    return trimmed(get_text(value))


def is_missing(value: Any) -> bool:
    """Whether a value is blank, or a mark such as #N/A that stands for no label."""
    if isinstance(value, str):
        text = trimmed(value)
        return not text or bool(_MISSING.fullmatch(text))
    return is_blank(value)


@lru_cache(4096)
def label_key(label: str) -> str:
    """Returns a label folded, and with 1.0 as 1, which is how spreadsheets and data frames write it."""
    text = fold(label).replace("\N{MINUS SIGN}", "-")
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", text)
    return whole[1] if whole else text


def number(value: Any, column: str, decimal: str | None, observations: Observations) -> float:
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", fold(get_text(value))).replace("\N{MINUS SIGN}", "-")
    if not isinstance(value, str):
        marks = "."
    elif decimal:
        marks = decimal
    else:
        marks = ".," if "," in text else "."
    readings = set()
    for mark in marks:
        if _GROUPED[mark].fullmatch(text):
            thousands = "," if mark == "." else "."
            with suppress(ValueError):
                readings.add(float(text.replace(thousands, "").replace(",", ".")))
    if len(readings) > 1:
        raise InputError(
            f"column {column!r} holds {text!r}, whose comma may mark decimals or thousands. Set the "
            'source\'s `decimal` to "," or ".".'
        )
    if not readings or not math.isfinite(*readings):
        raise InputError(f"column {column!r} holds {get_text(value)!r}, which is not a number.")
    if isinstance(value, str) and decimal is None:
        if re.search(r",\d*$", text) and _GROUPED[","].fullmatch(text):
            observations.add(("decimal comma", column))
        elif re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", text):
            observations.add(("point before three digits", column))
    return readings.pop()


def _zone(name: str | None, offset: int | None) -> tzinfo:
    if name and offset is None:
        raise ValueError("a zone's letters, such as CST, do not fix its offset")
    return dateutil.tz.tzoffset(None, offset or 0)


def moment(value: Any, column: str, day_first: bool | None) -> datetime:
    """Returns a time, in UTC unless it says otherwise. A number is seconds or milliseconds since 1970."""
    text = get_text(value)
    try:
        if re.fullmatch(r"(\d{9,10}|\d{13})(\.\d*)?", text):
            return datetime.fromtimestamp(float(text) / (1000 if float(text) > 1e11 else 1), UTC)
        with suppress(ValueError):
            parsed = datetime.fromisoformat(text)
            return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
        orders = [True, False] if day_first is None else [day_first]
        if re.match(r"\d{4}", text):  # the month follows a leading year
            orders = [False]
        # Parts that the text lacks come from the default, so two defaults show them up.
        readings, others = (
            {dateutil.parser.parse(text, default=default, dayfirst=order, tzinfos=_zone) for order in orders}
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        )
        if readings != others:
            raise ValueError("it lacks a day, month or year")
    except (ValueError, OverflowError):
        raise InputError(
            f"column {column!r} holds {text!r}, which is not a date. Write it as 2025-03-31, or as "
            "2025-03-31T14:30+01:00."
        ) from None
    # The parser takes the order as a hint, and swaps the two where it must.
    numbers = re.search(r"(?<![\d./-])(\d\d?)[./-](\d\d?)[./-]\d", text)
    if day_first is not None and numbers and int(numbers[2 if day_first else 1]) > 12:
        raise InputError(
            f"column {column!r} holds {text!r}, where the {'month' if day_first else 'day'} comes first, and "
            "the source's `day_first` says otherwise."
        )
    if len(readings) > 1:
        raise InputError(
            f"column {column!r} holds {text!r}, where the day or the month may come first. Set the source's "
            "`day_first` to true or false."
        )
    return readings.pop()


def is_among(text: str, labels: Sequence[str]) -> bool:
    """Whether the text is one of the labels, where `true`, `yes` and their opposites match any spelling."""
    key = label_key(text)
    return any(
        key == wanted
        or (wanted in ("true", "false", "yes", "no") and TRUTH.get(key) == TRUTH[wanted])
        or (not wanted and is_missing(text))
        for wanted in map(label_key, labels)
    )


def _holds(condition: Condition, value: Any, column: str, number: ReadNumber) -> bool:
    text = get_text(value)
    low = condition.at_least
    high = condition.at_most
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
