"""How a recipe names a row's values: by column, by dotted path, or in a "{column}" template."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import regex

from branchwise.contract.json import as_text, load_json
from branchwise.errors import InputError, suggest

Values = Mapping[str, Any]

EACH = "*"
REPLY = "reply"
BEFORE_REPLY = "before_reply"
_SPLIT_NAMES = {
    "train": "train",
    "test": "test",
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
_ASSISTANTS = ("assistant", "gpt", "model", "bot")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
_PADDING = regex.compile(r"[\s\p{Cf}]*")
_PADDING_AT_THE_END = regex.compile(r"[\s\p{Cf}]*", regex.REVERSE)


# Every row of a file may lack the same key.
_suggest = lru_cache(4096)(suggest)


class MissingColumnError(InputError):
    """A row has no column, or no path, of the name that was asked for."""


def fold(name: str) -> str:
    """Returns the form in which column names and labels are compared."""
    visible = name if name.isascii() else _INVISIBLE.sub("", unicodedata.normalize("NFKC", name))
    return " ".join(visible.split()).casefold().removesuffix(".")


def trimmed(text: str) -> str:
    """Returns the text without the spaces and invisible characters at its ends."""
    if text.isascii():
        return text.strip()
    start = _PADDING.match(text).end()
    end = _PADDING_AT_THE_END.match(text).start()
    return text[start:end]


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value in (None, "", [], {})


@lru_cache(4096)
def is_template(expression: str) -> bool:
    return bool(_PLACEHOLDER.search(expression))


def list_columns(expression: str) -> list[str]:
    return list(filter(None, _PLACEHOLDER.findall(expression))) if is_template(expression) else [expression]


def prefixes(column: str) -> list[str]:
    """Returns `a.b.c`, `a.b` and `a` for `a.b.c`, since a column's own name may hold a dot."""
    parts = column.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


@lru_cache(4096)
def find(column: str, names: tuple[str, ...]) -> tuple[str, str]:
    """Returns the one of `names` that holds `column`, and the path that is left inside it."""
    for prefix in prefixes(column):
        matches = [name for name in names if name == prefix]
        if not matches:
            matches = [name for name in names if fold(name) == fold(prefix)]
        if len(matches) > 1:
            raise InputError(f"{len(matches)} columns are named {prefix!r}. Rename all but one.")
        if matches:
            return matches[0], column[len(prefix) + 1 :]
    raise MissingColumnError(f"there is no column {column!r}. {_suggest(column, names) if names else ''}")


def structured(value: Any, column: str) -> Any:
    """Returns a cell's value, parsed if it is a list or an object that a table holds as JSON text."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    try:
        return load_json(value)
    except InputError as error:
        raise InputError(f"column {column!r} is {error}. Write lists and objects as JSON.") from None


def has_reply(turns: list[Any]) -> bool:
    """Whether the turns are a chat that ends with the assistant's turn."""
    last = turns[-1] if turns and isinstance(turns[-1], dict) else {}
    return get_text(last.get("role", last.get("from"))).lower() in _ASSISTANTS


def _named_items(items: list[Any], step: str) -> dict[str, Any]:
    """Returns the items of a list under the names by which a step of a path may pick them."""
    if step == REPLY and has_reply(items):
        return {step: items[-1]}
    if step == BEFORE_REPLY:
        return {step: items[:-1] if has_reply(items) else items}
    key, equals, wanted = step.partition("=")
    if equals:
        for item in items:
            if isinstance(item, dict) and get_text(item.get(key)) == wanted:
                return {step: item}
    return {str(position): item for position, item in enumerate(items)}


def cell(values: Values, column: str) -> Any:
    """Returns the value that a column's name, or a dotted path, leads to in a row."""
    if column in values:
        return values[column]
    name, path = find(column, tuple(values))
    if not path:
        return values[name]
    inner = structured(values[name], name)
    if isinstance(inner, list):
        step, _, rest = path.partition(".")
        if step == EACH and rest:
            return [
                cell(item, rest)
                for item in inner
                if isinstance(item, dict) and not find_missing(item, [rest])
            ]
        inner = _named_items(inner, step)
    if not isinstance(inner, dict):
        raise MissingColumnError(f"there is no column {column!r}: {name!r} holds no object.")
    return cell(inner, path)


def find_missing(values: Values, columns: Iterable[str]) -> list[str]:
    """Returns the columns that a row lacks. JSON often leaves out a key that has no value."""
    missing = []
    for column in columns:
        try:
            cell(values, column)
        except MissingColumnError:
            missing.append(column)
    return missing


def get_text(value: Any) -> str:
    return "" if value is None else as_text(value).strip()


def evaluate(values: Values, expression: str) -> Any:
    """Returns a column's value as it is, or a filled template, or None if all its columns are blank."""
    if not is_template(expression):
        return cell(values, expression)
    texts = {column: get_text(cell(values, column)) for column in list_columns(expression)}
    if texts and not any(texts.values()):
        return None
    return _PLACEHOLDER.sub(lambda match: texts[match[1]] if match[1] else match[0][0], expression).strip()


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> str | None:
    return next((_SPLIT_NAMES[word] for word in reversed(split_words(name)) if word in _SPLIT_NAMES), None)


def is_id(name: str) -> bool:
    words = split_words(name)
    return bool(words) and (words[-1] in ("id", "uid", "uuid", "qid") or words[0] == "id")
