"""The numbers, categories and dates in a JSON state, as named features for a linear model.

Checkpoints are trained on these exact names and values. Any change needs a new template version.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import combinations
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

NUM_BINS = 24
MAX_CROSSED_COLUMNS = 16
MAX_CATEGORY_LENGTH = 60
MAX_DEVIATIONS = 3.0
MIN_FITTING_SHARE = 0.9
# The share of values that occur once is the chance that the next is new, and a new category tells nothing.
MAX_NEW_SHARE = 0.1
BIN_WEIGHT = 0.7
CROSS_WEIGHT = 0.5

# What pandas reads as no value, so that a file and its DataFrame agree, and what databases write.
_MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "\\n", "?", "-"])
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_TEXT_KEY = re.compile(
    r"(text|body|message|content|description|review|comment|sentence|subject|title|summary|query|question"
    r"|utterance|command|prompt|request|note)s?\W*\d*$",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"\b(i|me|my|you|your|we|our|it|is|are|the|please)\b.| (me|it|you)$|\w\s?[?!。]")
# In a script without spaces, a word is about two characters.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\W\u0e00-\u0eff\u3040-\u9fff]\S*")
_AROUND_A_NUMBER = re.compile(r"[\s$€£¥₹%'\u2019]")
_GROUPED = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?"),
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = re.compile(
    r"(?:[a-z]+day,? |[a-z]{3}, )?(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+"
    r"(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(\d{4}|\d\d?)"
    r"(?:[t, ]+(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)? ?([ap]m)? ?(?:z|utc|gmt|([+-]\d\d):?(\d\d))?)?"
)
_SINCE_1970 = re.compile(r"(1\d{9})(\d{3})?(\.\d+)?")


class StateColumn(BaseModel):
    """How one key of a state is read. It holds none of the key's texts."""

    kind: Literal["number", "category", "date"]
    edges: list[float] = []
    """Where a number's quantile bins meet."""
    centre: float = 0.0
    scale: float = 1.0
    """A number's standard deviation, or half the days from the first date to the last."""
    recurs: bool = False
    """Whether a number's values recur as codes do, so that each is a category too."""
    decimal: Literal[".", ","] = "."
    day_first: bool = False
    has_seasons: bool = False
    """Whether the dates spread over the year. If they bunch up, a month is a period that will not return."""
    has_time: bool = False


def _fold(value: Any) -> str | None:
    """Returns a cell as folded text, "" if it is empty, and None if it is no number, category or date."""
    if isinstance(value, dict | list):
        return None
    text = str(value)
    if len(text) > MAX_CATEGORY_LENGTH:
        return None
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return "" if text in _MISSING else _TRUTH.get(text, text)


def _parse_number(text: str, decimal: str) -> float | None:
    text = _AROUND_A_NUMBER.sub("", text).replace("\N{MINUS SIGN}", "-")
    for mark in (decimal, "." if decimal == "," else ","):
        if _GROUPED[mark].fullmatch(text):
            try:
                number = float(text.replace("." if mark == "," else ",", "").replace(",", "."))
            except ValueError:
                return None
            return number if abs(number) < 1e100 else None
    return None


def _parse_date(text: str, day_first: bool) -> datetime | None:
    """Returns a time with no zone: in UTC if the text has an offset, and else as it is written."""
    if since := _SINCE_1970.fullmatch(text):
        return datetime.fromtimestamp(int(since[1]), UTC).replace(tzinfo=None)
    match = _DATE.fullmatch(text)
    if not match:
        return None
    first, second, third, hour, minute, seconds, half, zone_hours, zone_minutes = match.groups("")
    try:
        if first.isdigit() and len(first) == 4:
            year, month, day = first, second, third
        elif len(third) < 2:
            return None
        elif second.isalpha() or (first.isdigit() and int(second) <= 12 and (day_first or int(first) > 12)):
            day, month, year = first, second, third
        else:
            month, day, year = first, second, third
        return datetime(
            int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100,
            _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month),
            int(day),
            int(hour) % 12 + 12 * (half == "pm") if half else int(hour or 0),
            int(minute or 0),
            int(seconds or 0),
        ) - timedelta(hours=int(zone_hours or 0), minutes=int(zone_hours[:1] + zone_minutes or 0))
    except (ValueError, OverflowError):
        return None


def _spell(number: float) -> str:
    return str(int(number)) if number.is_integer() else f"{number:.6g}"


def _recur(counts: Counter[Any]) -> bool:
    once = sum(count == 1 for count in counts.values())
    return once <= MAX_NEW_SHARE * counts.total() and len(counts) <= counts.total() / 3


def _describe_dates(texts: Sequence[str], min_fitting: float) -> StateColumn | None:
    starts = [match for text in texts if (match := re.match(r"(\d\d?)([-/.])(\d\d?)\2", text))]
    # Where no date tells, points between the parts are the European way.
    day_first = any(int(start[1]) > 12 or start[2] == "." for start in starts)
    day_first &= not any(int(start[3]) > 12 for start in starts)
    times = [time for text in texts if (time := _parse_date(text, day_first))]
    if len(times) < min_fitting:
        return None
    days = [time.toordinal() for time in times]
    first, early, late, last = np.quantile(days, [0.02, 0.25, 0.75, 0.98]).round().tolist()
    return StateColumn(
        kind="date",
        centre=(first + last) / 2,
        scale=max(1.0, (last - first) / 2),
        day_first=day_first,
        has_seasons=late - early > 365 / 3,
        has_time=len({time.hour for time in times}) > 2,  # midnight in one zone is two hours of UTC
    )


def _describe_numbers(texts: Sequence[str], min_fitting: float) -> StateColumn | None:
    has_comma = any(_GROUPED[","].fullmatch(text) and not _GROUPED["."].fullmatch(text) for text in texts)
    decimal: Literal[".", ","] = "," if has_comma else "."
    numbers = [number for text in texts if (number := _parse_number(text, decimal)) is not None]
    if len(numbers) < min_fitting:
        return None
    distinct = np.unique(numbers)
    above = np.arange(1, len(distinct))
    if len(distinct) > NUM_BINS:
        quantiles = np.quantile(numbers, np.arange(1, NUM_BINS) / NUM_BINS, method="lower")
        above = np.unique(np.searchsorted(distinct, quantiles, side="right").clip(max=len(distinct) - 1))
    # So that a few outliers do not squeeze all the others together.
    usual = np.clip(numbers, *np.quantile(numbers, [0.02, 0.98]))
    return StateColumn(
        kind="number",
        # Between two values, so that rounding cannot move one of them to another bin.
        edges=((distinct[above - 1] + distinct[above]) / 2).tolist(),
        centre=float(usual.mean()),
        scale=float(usual.std()) if np.ptp(usual) else float(np.ptp(distinct)) or 1.0,
        recurs=_recur(Counter(numbers)),
        decimal=decimal,
    )


def _are_categories(key: str, texts: Sequence[str]) -> bool:
    """A category that is read as text loses little, and the reverse loses all, so doubt means text."""
    counts = Counter(texts)
    if _TEXT_KEY.search(key) or not _recur(counts):
        return False
    words = np.mean([len(_WORD.findall(text)) for text in counts])
    sentences = sum(bool(_SENTENCE.search(text)) for text in counts if " " in text or len(text) > 3)
    return bool(words <= (3 if len(counts) <= 6 else 2)) and sentences <= len(counts) / 10


def find_columns(states: Sequence[Any]) -> dict[str, StateColumn]:
    """Returns the keys that hold numbers, categories or dates in a sample of training states."""
    cells: dict[str, list[str | None]] = defaultdict(list)
    for state in states:
        for key, value in state.items() if isinstance(state, dict) else ():
            if (text := _fold(value)) != "":
                cells[key].append(text)
    columns = {}
    for key, filled in sorted(cells.items()):
        texts = list(filter(None, filled))
        min_fitting = MIN_FITTING_SHARE * len(filled)
        if column := _describe_dates(texts, min_fitting) or _describe_numbers(texts, min_fitting):
            columns[key] = column
        elif len(texts) >= min_fitting and _are_categories(key, texts):
            columns[key] = StateColumn(kind="category")
    return columns


def _add_features(features: dict[str, float], key: str, column: StateColumn, value: Any) -> str | None:
    """Returns the name under which the value is crossed with others, if any, or None if it does not fit."""
    text = _fold(value)
    if text is None:
        return None
    if not text:
        features[f"{key}="] = 1.0
        return ""
    if column.kind == "date":
        if not (time := _parse_date(text, column.day_first)):
            return None
        # A later date counts as the last one in training, so no trend runs on for ever.
        features[f"{key}:time"] = max(-1.0, min(1.0, (time.toordinal() - column.centre) / column.scale))
        features[f"{key}:weekday={time.weekday()}"] = 1.0
        if column.has_seasons:
            features[f"{key}:month={time.month}"] = BIN_WEIGHT
        if column.has_time:
            features[f"{key}:hour={time.hour}"] = features[f"{key}:hours={time.hour // 3}"] = BIN_WEIGHT
        features[name := f"{key}:weekend={time.weekday() > 4}"] = BIN_WEIGHT
        return name
    number = _parse_number(text, column.decimal if isinstance(value, str) else ".")
    if column.kind == "category":
        features[name := f"{key}={text if number is None else _spell(number)}"] = 1.0
        return name
    if number is None:
        return None
    deviations = (number - column.centre) / column.scale
    features[f"{key}:value"] = max(-MAX_DEVIATIONS, min(MAX_DEVIATIONS, deviations))
    position = bisect_right(column.edges, number)
    # One for each edge, so that neighbouring bins share most of their weights.
    for edge in range(len(column.edges)):
        features[f"{key}>{edge}"] = BIN_WEIGHT / 2 if edge < position else -BIN_WEIGHT / 2
    if column.recurs:
        features[f"{key}={_spell(number)}"] = BIN_WEIGHT
    return f"{key}~{position * 4 // (len(column.edges) + 1)}"


def split_state(state: Any, columns: Mapping[str, StateColumn]) -> tuple[Any, dict[str, float]]:
    """Returns the state less its columns and blanks, and the columns' features. A misfit value stays."""
    if not (columns and isinstance(state, dict)):
        return state, {}
    prose = {key: value for key, value in state.items() if value is not None and str(value)}
    features: dict[str, float] = {}
    crossed = []
    for key, column in columns.items():
        name = _add_features(features, key, column, state.get(key))
        if name is not None:
            prose.pop(key, None)
        if name:
            crossed.append(name)
    if len(columns) <= MAX_CROSSED_COLUMNS:
        features.update(dict.fromkeys(map("\t".join, combinations(sorted(crossed), 2)), CROSS_WEIGHT))
    return prose, features
