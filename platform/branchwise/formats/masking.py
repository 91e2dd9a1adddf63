"""Redacting the decision log. A name that outcomes refer to becomes its hash, so that they still match."""

from collections.abc import Iterable

from branchwise.contract.hashing import stable_hash
from branchwise.contract.redaction import Redactor


def masked(name: str) -> str:
    """Returns the stand-in for an option's name or a question's id, in decisions and outcomes alike."""
    return f"[hash {stable_hash(name) % 2**64:016x}]"


def mask_if_matched(name: str, redactor: Redactor) -> str:
    # One character, such as a position, tells nothing.
    return name if len(name) < 2 or redactor.text(name) == name else masked(name)


class LogRedactor(Redactor):
    """Applies the patterns of flags and of versions, several of which may have one name."""

    def __init__(self, patterns: Iterable[tuple[str, str]]) -> None:
        first: dict[str, str] = {}
        namesakes = [(name, one) for name, one in patterns if first.setdefault(name, one) != one]
        super().__init__(first, never_fails=True)
        self._namesakes = LogRedactor(namesakes) if namesakes else None

    def text(self, text: str) -> str:
        text = super().text(text)
        return self._namesakes.text(text) if self._namesakes else text
