"""The errors that a caller may want to tell apart. Each message names the cause and the mend."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class BranchwiseError(Exception):
    """Base of every error that Branchwise raises on purpose."""


class InputError(BranchwiseError, ValueError):
    """A request, record, recipe, file or model name that cannot be used as given."""


class TokenLimitError(InputError):
    """Text past one of the model's token limits. It is refused, never truncated."""


class ChangedFolderError(InputError):
    """A folder that a model names, and that no longer holds what the model was made or judged with."""


def suggest(word: str, known: Iterable[str], max_listed: int = 12) -> str:
    """Returns a sentence that offers the nearest known word, or else lists them."""
    names = list(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(repr(name) for name in names[:max_listed])
    return f"Use one of {listed}{', ...' if len(names) > max_listed else '.'}"


def join_first(shown: Sequence[str], total: int) -> str:
    """Lists the first few of some names, and counts the rest."""
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")


def first_line(error: BaseException) -> str:
    """Returns the error's first line. Libraries follow the cause with advice that is not for our users."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def error_prefix(place: str) -> Iterator[None]:
    """Puts a file, line or field in front of any input error raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None
