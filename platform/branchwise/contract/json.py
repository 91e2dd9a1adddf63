"""JSON as a request may hold it: parsing it, its limits, and its text."""

import json
import math
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Annotated, Any

from pydantic import AfterValidator, WithJsonSchema

from branchwise.errors import InputError

MAX_DEPTH = 64
MAX_BODY_BYTES = 32 * 1024 * 1024
# A rarer key is more likely a user's data, such as an id, than part of the states' form.
MIN_KEY_SHARE = 0.1
MAX_ORDERED_KEYS = 1000


def _check_content(value: Any) -> Any:
    if not isinstance(value, str | dict | list):
        raise ValueError("must be a string, an object or an array")
    return value


Content = Annotated[
    Any, AfterValidator(_check_content), WithJsonSchema({"type": ["string", "object", "array"]})
]


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def check_json(value: Any, depth: int = 1) -> None:
    """Refuses what Python holds happily but the wire format forbids."""
    if isinstance(value, str):
        if not is_unicode(value):
            raise ValueError("text holds a lone surrogate, which is not valid Unicode")
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(f"JSON is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict) and not all(map(isinstance, value, repeat(str))):
            raise ValueError("object keys must be strings")
        items = (*value, *value.values()) if isinstance(value, dict) else value
        for item in items:
            if not (item is None or (type(item) is str and item.isascii())):  # most are, and a call is slow
                check_json(item, depth + 1)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("numbers must be finite")
    elif value is not None and not isinstance(value, int):
        raise ValueError(f"a {type(value).__name__} is not a JSON value")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen:
            raise ValueError(f"the key {key!r} appears twice in one object")
        seen[key] = value
    return seen


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def load_json(text: str | bytes) -> Any:
    try:
        return _DECODER.decode(text.removeprefix(BOM_UTF8).decode() if isinstance(text, bytes) else text)
    except RecursionError:
        raise InputError(f"JSON is nested more than {MAX_DEPTH} levels deep") from None
    except json.JSONDecodeError as error:
        is_one_line = "\n" not in error.doc.rstrip()
        place = f"character {error.pos + 1}" if is_one_line else f"line {error.lineno}, column {error.colno}"
        raise InputError(f"not valid JSON: {error.msg} ({place})") from None
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None


def as_text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def sort_keys(value: Any, first: Sequence[str]) -> Any:
    """Returns a copy in which every object has the keys `first` in that order, and then the rest sorted."""
    ranks = {key: rank for rank, key in enumerate(first)}

    def ordered(value: Any) -> Any:
        if isinstance(value, dict):
            keys = sorted(value, key=lambda key: (ranks.get(key, len(ranks)), key))
            return {key: ordered(value[key]) for key in keys}
        return list(map(ordered, value)) if isinstance(value, list) else value

    return ordered(value)


def _walk_keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk_keys(item)


def find_common_keys(states: Iterable[Any]) -> list[str]:
    """Returns the keys that recur among the states' objects, in the order in which they first appear."""
    listed = [keys for state in states if (keys := list(dict.fromkeys(_walk_keys(state))))]
    counts = Counter(key for keys in listed for key in keys)
    common = [key for key, count in counts.items() if count >= max(2, MIN_KEY_SHARE * len(listed))]
    return common[:MAX_ORDERED_KEYS]


def walk_texts(value: Any) -> Iterator[str]:
    """Yields every string in a JSON value, apart from its objects' keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from walk_texts(item)
