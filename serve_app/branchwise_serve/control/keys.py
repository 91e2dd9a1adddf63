"""Reading API keys and their rate limits. Only digests are kept."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from branchwise.errors import InputError
from branchwise.storage.text import open_text
from branchwise_serve.shared_state import Rates


def digest_of(key: str) -> str:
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
        rates[digest_of(match[1])] = float(match[2]) if match[2] else None
    return rates


def read_keys(path: Path) -> Rates:
    with open_text(path) as file:
        return parse_keys(file, f"{path}, line")
