"""Opening a file as text."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from branchwise.errors import InputError


def decoded(stream: Any, encoding: str = "utf-8") -> TextIO:
    """Returns the binary stream as text. A byte-order mark overrules `encoding`."""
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
