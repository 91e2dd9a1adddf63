"""The errors that a caller may want to tell apart. Each message names the cause and the mend."""

import difflib
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO


class BranchwiseError(Exception):
    """Base of every error that Branchwise raises on purpose."""


class InputError(BranchwiseError, ValueError):
    """A request, record, recipe, file or model name that cannot be used as given."""


class TokenLimitError(InputError):
    """Text past one of the model's token limits. It is refused, never cut."""


def suggest(word: str, known: Iterable[str], most_listed: int = 12) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    names = list(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(repr(name) for name in names[:most_listed])
    return f"Use one of {listed}{', ...' if len(names) > most_listed else '.'}"


def first_line(error: BaseException) -> str:
    """Libraries follow the cause with advice that is not for our users."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_format(found: object, supported: int, what: str) -> None:
    if found != supported:
        raise InputError(
            f"{what} has format version {found}, and this release reads version {supported}. "
            "If a newer Branchwise wrote it, upgrade."
        )


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts a file, line or field in front of any input error raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None


def decoded(stream: Any, encoding: str = "utf-8") -> TextIO:
    """A byte-order mark overrules `encoding`."""
    buffered = io.BufferedReader(stream)
    marked = json.detect_encoding(buffered.peek(4)[:4])
    return io.TextIOWrapper(buffered, marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            yield decoded(file)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
