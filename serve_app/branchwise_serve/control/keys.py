"""Reading API keys and their rate limits. Only digests are kept."""

import hashlib
import math
import re
import time
from collections.abc import Iterable
from pathlib import Path

from branchwise.errors import InputError
from branchwise.storage.text import open_text
from branchwise_serve.shared_state import Rates

# Long enough for an editor or a deploy to put a new file in the old one's place.
GRACE_SECONDS = 5
_HOW = "write a key in ASCII, and optionally its requests a second."


def hash_key(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def _parse_valid(entries: Iterable[str]) -> tuple[Rates, list[int]]:
    """Returns each key's rate limit by its digest, and the numbers of the broken entries."""
    rates: Rates = {}
    broken = []
    for number, entry in enumerate(entries, start=1):
        text = re.sub(r"(^|\s)#.*", "", entry, flags=re.DOTALL).strip()
        match = re.fullmatch(r"([!-~]+)(?:\s+(\d*\.?\d+)(?:/s)?)?", text)
        if match and (not match[2] or float(match[2])):
            rates[hash_key(match[1])] = float(match[2]) if match[2] else None
        elif text:
            broken.append(number)
    return rates, broken


def parse_keys(entries: Iterable[str], source: str) -> Rates:
    """Refuses a broken entry. The error never quotes it, since it may hold a key."""
    rates, broken = _parse_valid(entries)
    if broken:
        raise InputError(f"{source} {broken[0]}: {_HOW}")
    return rates


def read_keys(path: Path) -> Rates:
    with open_text(path) as file:
        return parse_keys(file, f"{path}, line")


class KeyFile:
    """A running endpoint's key file. Whatever is wrong with it, a key that is not in it stops working."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: list[str] | None = None
        self._read_at = -math.inf
        self.rates: Rates = {}
        self.fault: str | None = None

    def refresh(self) -> None:
        try:
            with open_text(self._path) as file:
                file.reconfigure(errors="replace")  # type: ignore[attr-defined]
                lines = list(file)
        except InputError as error:
            self.fault = f"{error} Its keys stop working after {GRACE_SECONDS} seconds of that."
            self._lines = None
            if time.monotonic() - self._read_at > GRACE_SECONDS:
                self.rates = {}
            return
        self._read_at = time.monotonic()
        if lines != self._lines:
            self._lines = lines
            self.rates, broken = _parse_valid(lines)
            self.fault = f"{self._path}, line {broken[0]} is left out: {_HOW}" if broken else None
