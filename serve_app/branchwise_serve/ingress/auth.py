"""API keys and their rate limits. Only digests are kept."""

import hashlib
import hmac
import math
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from branchwise.errors import InputError
from branchwise.storage.text import open_text

RECHECK_SECONDS = 1

Rates = dict[str, float | None]
"""By a key's digest: the requests that it may make each second, or None for any number."""


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def parse_keys(entries: Iterable[str], place: str) -> Rates:
    """Returns each key's rate limit, by its digest. An error never quotes an entry, which may hold a key."""
    rates: Rates = {}
    for number, entry in enumerate(entries, start=1):
        text = re.sub(r"(^|\s)#.*", "", entry, flags=re.DOTALL).strip()
        if not text:
            continue
        match = re.fullmatch(r"([!-~]+)(?:\s+(\d*\.?\d+)(?:/s)?)?", text)
        if not match or (match[2] and not float(match[2])):
            raise InputError(f"{place} {number}: write a key in ASCII, and optionally its requests a second.")
        rates[_digest(match[1])] = float(match[2]) if match[2] else None
    return rates


def read_keys(path: Path) -> Rates:
    with open_text(path) as file:
        return parse_keys(file, f"{path}, line")


class Keys:
    """The keys that an endpoint accepts, kept in step with their file, and what each has left to spend."""

    def __init__(self, fixed: Mapping[str, float | None], file: Path | None) -> None:
        self._fixed = dict(fixed)
        self._file = file
        self._rates = self._fixed
        self._read_at = -math.inf
        self._allowances: dict[str, tuple[float, float]] = {}
        self.fault: str | None = None
        """Why the file's last good keys are still in use."""

    def refresh(self) -> None:
        if self._file and time.monotonic() - self._read_at >= RECHECK_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._rates = self._fixed | read_keys(self._file)
                self.fault = None
            except InputError as error:
                self.fault = str(error)

    def identify(self, authorization: str) -> str | None:
        """Returns the digest of a known key. Every key is compared, so the time taken says nothing of any."""
        self.refresh()
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip())
        matches = [digest for digest in self._rates if hmac.compare_digest(digest, given)]
        return matches[0] if matches and scheme.lower() == "bearer" else None

    def wait_before(self, digest: str) -> float:
        """Returns the seconds to wait, or 0 and counts the request. A key can save up one second's worth."""
        rate = self._rates.get(digest)
        if rate is None:
            return 0
        now = time.monotonic()
        most = max(1.0, rate)
        left, then = self._allowances.get(digest, (most, now))
        left = min(most, left + (now - then) * rate)
        if left >= 1:
            self._allowances[digest] = left - 1, now
            return 0
        self._allowances[digest] = left, now
        return (1 - left) / rate
