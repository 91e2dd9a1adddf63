"""Hashes that checkpoints, data sets and decision logs store. They must never change."""

import hashlib
import json

from branchwise.contract.requests import Noul, NoulCriteria, Question


def content_key(question: Question) -> str:
    """Returns a key shared by questions that say the same, whatever their ids, labels or order of options."""
    is_noul = isinstance(question, Noul)
    criteria = dict(question.criteria or NoulCriteria()) if is_noul else question.criteria
    return json.dumps([question.type, question.instructions, criteria], sort_keys=True)


def content_hash(question: Question) -> str:
    """Returns the hash of `content_key`. Checkpoints and decision logs store it, so it must never change."""
    return str(stable_hash(content_key(question)))


def stable_hash(text: str) -> int:
    """Returns a signed 64-bit hash that is the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big", signed=True)
