"""A guard outside the model: is a state like those that it was trained and calibrated on?

A model's own confidence cannot say. It is often sure of text that it cannot read.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import numpy as np

from branchwise.contract.answers import StateWarning
from branchwise.contract.json import as_text, walk_texts
from branchwise.contract.records import Record
from branchwise.decision.likeness import Likeness
from branchwise.formats.manifest import GuardWarning, StateProfile

# Checkpoints hold n-grams hashed with these, so they must never change.
_GRAM = 4
_BITS = 22
_MULTIPLIER = 0x9E3779B97F4A7C15

NUM_HASHES = 2**_BITS
_SHIFT = np.uint64(64 - _BITS)
_POWERS = np.array([pow(_MULTIPLIER, _GRAM - offset, 2**64) for offset in range(_GRAM)], np.uint64)

# Counted as familiar n-grams of every state, so that one rare word in a short one is no alarm.
_BENEFIT_OF_DOUBT = 20
_MIN_NOVELTY_LIMIT = 0.25
_NOVELTY_QUANTILE = 0.995
_NOVELTY_MARGIN = 0.05
_MIN_HELD_OUT = 30
# A script is known from this many letters, or this share of them if that is less.
_KNOWN_LETTERS = 500
_KNOWN_SHARE = 0.005
# Hashing takes 30 bytes for each character.
_STATES_AT_A_TIME = 128


@lru_cache(2**16)
def _folded(character: str) -> str:
    """Letters lose their case and accents. Digits, emoji and signs only part the words."""
    if unicodedata.category(character).startswith("M"):
        return ""
    if not character.isalpha():
        return " "
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKD", character).casefold()))


@lru_cache(2**16)
def _script(letter: str) -> str:
    return unicodedata.name(letter, "unnamed").split()[0].partition("-")[0].capitalize()


_FOLDED_ASCII = "".join(_folded(chr(code)) for code in range(128)).encode().ljust(256)


def _fold(state: Any) -> str:
    """Returns a state's words, with one space between them."""
    # An object's keys are left out, since they are the same in familiar states and in strange ones.
    text = state if isinstance(state, str) else " ".join(walk_texts(state))
    if text.isascii():  # the same result, several times as fast
        return b" ".join(text.encode().translate(_FOLDED_ASCII).split()).decode()
    return " ".join("".join(map(_folded, text)).split())


def _count_letters(words: str) -> dict[str, int]:
    """Returns the number of letters in each script."""
    letters = words.replace(" ", "")
    return {_script("a"): len(letters)} if letters and letters.isascii() else Counter(map(_script, letters))


def _hash_grams(words: str) -> np.ndarray:
    """Hashes each run of characters as a polynomial in the multiplier, modulo 2**64."""
    codes = np.frombuffer(f" {words} ".encode("utf-32-le"), np.uint32)
    if len(codes) < _GRAM:
        return np.empty(0, np.int64)
    return (np.correlate(codes, _POWERS) >> _SHIFT).view(np.int64)


def _measure_novelty(seen: np.ndarray, texts: Sequence[str]) -> list[float]:
    """Returns the share of each folded text's n-grams that were never met."""
    novelties = []
    for first in range(0, len(texts), _STATES_AT_A_TIME):
        some = texts[first : first + _STATES_AT_A_TIME]
        # Each text keeps a space at either end, and the n-grams that span two texts are not counted.
        is_seen = seen.take(_hash_grams("  ".join(some))).tobytes()
        start = 0
        for text in some:
            count = len(text) + 3 - _GRAM if text else 0
            novelties.append(is_seen.count(0, start, start + count) / (count + _BENEFIT_OF_DOUBT))
            start += len(text) + 2
    return novelties


@dataclass(frozen=True)
class Guard:
    """What a model's known states were like, to warn of a state that is unlike them."""

    profile: StateProfile
    seen: np.ndarray
    """For each hash, whether an n-gram with it was met."""
    prototypes: np.ndarray | None = None
    """The mean of a few similar states in each row. Without a projection, each is of unit length."""
    labels: np.ndarray | None = None
    """A hash of each prototype's label."""
    projection: np.ndarray | None = None
    """Onto the directions that tell the labels apart, where they are topics."""

    @classmethod
    def fit(cls, trained: Iterable[Record], held_out: Sequence[Record], earlier: Self | None = None) -> Self:
        """Profiles the states. Held-out ones set the novelty limit; if they are few, trained ones help."""
        held_out = list(held_out)
        are_few = len(held_out) < _MIN_HELD_OUT

        def those_kept() -> Iterator[Record]:
            for number, record in enumerate(trained):
                if are_few and number % 5 == 4 and len(held_out) < 2000:
                    held_out.append(record)
                else:
                    yield record

        blank = StateProfile(letters={}, shortest=2**31, longest=0, novelty_limit=1.0)
        start = earlier or cls(blank, np.zeros(NUM_HASHES, bool))
        guard = start.widened(those_kept())
        novelties = _measure_novelty(guard.seen, [_fold(record.state) for record in held_out]) or [1.0]
        usual = float(np.quantile(novelties, _NOVELTY_QUANTILE))
        guard.profile.novelty_limit = max(_MIN_NOVELTY_LIMIT, usual + _NOVELTY_MARGIN)
        return guard.widened(held_out)

    def widened(self, records: Iterable[Record]) -> Self:
        profile = self.profile.model_copy()
        seen = self.seen.copy()
        letters = Counter(self.profile.letters)
        for record in records:
            words = _fold(record.state)
            seen[_hash_grams(words)] = True
            letters.update(_count_letters(words))
            if not words:
                profile.some_have_no_letters = True
            length = len(as_text(record.state))
            min_length = len(as_text(record.state[:1])) if record.conversation else length
            profile.shortest = min(profile.shortest, min_length)
            profile.longest = max(profile.longest, length)
        profile.letters = dict(letters.most_common())
        return replace(self, profile=profile, seen=seen)

    @cached_property
    def likeness(self) -> Likeness:
        assert self.prototypes is not None
        return Likeness(self.prototypes, self.labels, self.projection)

    @cached_property
    def _known_scripts(self) -> set[str]:
        letters = self.profile.letters
        enough = max(1, min(_KNOWN_LETTERS, _KNOWN_SHARE * sum(letters.values())))
        return {script for script, count in letters.items() if count >= enough}

    def _describe_strange_letters(self, words: str) -> str | None:
        letters = _count_letters(words)
        strange = sorted(set(letters) - self._known_scripts)
        num_strange = sum(letters[script] for script in strange)
        share = num_strange / max(1, sum(letters.values()))
        if share >= 0.5 or (share >= 0.1 and num_strange >= 4):
            return f"{share:.0%} of its letters are in an unfamiliar script: {', '.join(strange)}."
        return None

    def check(
        self, states: Sequence[Any], vectors: np.ndarray | None = None
    ) -> dict[int, list[StateWarning]]:
        """Returns the warnings of each state that has any, by row. Without `vectors`, no topic is judged."""
        profile = self.profile
        warnings: dict[int, list[StateWarning]] = {}
        warn = partial(self._warn, warnings)
        texts = list(map(_fold, states))
        knows_ascii = _script("a") in self._known_scripts
        limit = profile.novelty_limit
        min_length, max_length = profile.shortest / 3, 1.5 * profile.longest + 20
        for row, novelty in enumerate(_measure_novelty(self.seen, texts)):
            words = texts[row]
            if not (knows_ascii and words.isascii()) and (message := self._describe_strange_letters(words)):
                warn(row, "script", message)
            elif novelty > limit:
                warn(row, "novelty", f"Its wording is unfamiliar: novelty {novelty:.2f}, limit {limit:.2f}.")
            length = len(as_text(states[row]))
            if not min_length <= length <= max_length:
                usual = f"{profile.shortest:,} to {profile.longest:,}"
                warn(
                    row, "length", f"It has {length:,} characters, where the model's own states have {usual}."
                )
            elif not (words or profile.some_have_no_letters):
                warn(row, "novelty", "It has no letters.")
        if vectors is not None:
            self.check_topics(range(len(states)), vectors, warnings)
        return warnings

    def check_topics(
        self, rows: Sequence[int], vectors: np.ndarray, warnings: dict[int, list[StateWarning]]
    ) -> None:
        """Adds to the warnings of those rows, whose states have those vectors."""
        limit = self.profile.topics.limit if self.profile.topics else None
        if limit is not None and self.prototypes is not None:
            likeness = self.likeness.measure(vectors, limit)
            for number in np.flatnonzero(likeness < limit).tolist():
                message = f"Its topic is unfamiliar: likeness {likeness[number]:.2f}, limit {limit:.2f}."
                self._warn(warnings, rows[number], "off_topic", message)

    def _warn(
        self, warnings: dict[int, list[StateWarning]], row: int, kind: GuardWarning, message: str
    ) -> None:
        if kind not in self.profile.silenced:
            warnings.setdefault(row, []).append(StateWarning(type=kind, message=message))
