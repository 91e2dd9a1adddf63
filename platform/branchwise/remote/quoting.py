"""Quoting what an endpoint said: briefly, with its cause, and without the key."""

import base64
import html
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from branchwise.remote.address import KEY_VARIABLE

# A reply may truncate or wrap the key, so every run of this many of its characters is hidden.
MIN_KEY_PART = 8
MAX_QUOTED_CHARACTERS = 400
MAX_SEARCHED_CHARACTERS = 200_000
_CAUSES = ("detail", "error", "error_type", "message", "msg")
_ESCAPE = re.compile(r"\\{1,16}(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(?=[/\"']))|\x00")
_MARKUP = re.compile(r"<(style|script)\b[^<]*|<[a-z/!][^<>]*>", re.IGNORECASE)


def read_key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _unescape(text: str) -> str:
    plain = _ESCAPE.sub(lambda match: chr(int(code, 16)) if (code := match[1] or match[2]) else "", text)
    return re.sub(r"\\+", r"\\", html.unescape(unquote(plain)))


def hide_key(text: str) -> str:
    """Returns the text without the key, whether that is whole, truncated, escaped or in base64."""
    key = read_key()
    if not key:
        return text
    plain = _unescape(text)
    if len(key) < MIN_KEY_PART:  # such as `local`, which is no reason to garble `localhost`
        pattern = rf"(?<![^\W_]){re.escape(key)}(?![^\W_])"
    else:
        encoded = (base64.b64encode(bytes(shift) + key.encode()).decode() for shift in range(3))
        forms = [key, _unescape(key), *encoded]
        parts = {
            form[end - MIN_KEY_PART : end] for form in forms for end in range(MIN_KEY_PART, len(form) + 1)
        }
        pattern = "|".join(map(re.escape, sorted(parts)))
    pieces: list[str] = []
    end = 0
    for match in re.finditer(f"(?=({pattern}))", plain, re.IGNORECASE):
        if not pieces or match.start() > end:
            pieces += [plain[end : match.start()], "[the key]"]
        end = match.end(1)
    return "".join([*pieces, plain[end:]]) if pieces else text


def _find_causes(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_causes(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _find_causes(item, name)
    elif isinstance(value, str) and name in _CAUSES:
        yield value


def quote(text: str) -> str:
    """Of a long text it keeps an error's messages or a page's words, and of those the two ends."""
    if len(text) > MAX_QUOTED_CHARACTERS:
        with suppress(ValueError, RecursionError):
            text = ": ".join(_find_causes(json.loads(text))) or text
    text = hide_key(_shorten(text, MAX_SEARCHED_CHARACTERS))
    if text.lstrip().startswith("<"):
        text = hide_key(_MARKUP.sub(" ", text))
    return repr(_shorten(" ".join(text.split()), MAX_QUOTED_CHARACTERS))


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[-length // 2 :]}"
