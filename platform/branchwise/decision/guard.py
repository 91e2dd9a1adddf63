"""A guard outside the model: is a state like those that it was trained and calibrated on?

A model's own confidence cannot say. It is often sure of text that it cannot read.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from branchwise.artifacts.checkpoint import NGRAMS, TOPICS, Checkpoint
from branchwise.contract.answers import StateWarning
from branchwise.contract.json import as_text, texts_in
from branchwise.contract.records import Record
from branchwise.formats.manifest import StateProfile

# Checkpoints hold n-grams hashed with these, so they must never change.
_GRAM = 4
_BITS = 22
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# Counted as familiar n-grams of every state, so that one rare word in a short one is no alarm.
_BENEFIT_OF_DOUBT = 20
_MIN_NOVELTY_LIMIT = 0.25
_NOVELTY_QUANTILE = 0.995
_NOVELTY_MARGIN = 0.05
_MIN_HELD_OUT = 30
# A script is known from this many letters, or this share of them if that is less.
_KNOWN_LETTERS = 500
_KNOWN_SHARE = 0.005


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


_FOLDED_ASCII = "".join(_folded(chr(code)) for code in range(128))


class _Text:
    def __init__(self, state: Any) -> None:
        self.length = len(as_text(state))
        # An object's keys are left out, since they are the same in familiar states and in strange ones.
        text = " ".join(texts_in(state))
        self.letters: dict[str, int]
        if text.isascii():  # the same result, several times as fast
            words = text.translate(_FOLDED_ASCII).split()
            self.letters = {_script("a"): sum(map(len, words))} if words else {}
        else:
            words = "".join(map(_folded, text)).split()
            self.letters = Counter(map(_script, "".join(words)))
        codes = np.frombuffer(f" {' '.join(words)} ".encode("utf-32-le"), np.uint32).astype(np.uint64)
        hashes = np.zeros(max(0, len(codes) - _GRAM + 1), np.uint64)
        for offset in range(_GRAM):
            hashes = (hashes + codes[offset : offset + len(hashes)]) * _MULTIPLIER
        self.grams = hashes >> np.uint64(64 - _BITS)

    def novelty(self, seen: np.ndarray) -> float:
        return np.count_nonzero(~seen[self.grams]) / (len(self.grams) + _BENEFIT_OF_DOUBT)


@dataclass(frozen=True)
class Guard:
    """What a model's known states were like, to warn of a state that is unlike them."""

    profile: StateProfile
    seen: np.ndarray
    """For each hash, whether an n-gram with it was met."""
    prototypes: np.ndarray | None = None
    """A unit vector in each row, for each topic that the states had."""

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
        start = earlier or cls(blank, np.zeros(2**_BITS, bool))
        guard = start.widened(those_kept())
        novelties = [_Text(record.state).novelty(guard.seen) for record in held_out] or [1.0]
        usual = float(np.quantile(novelties, _NOVELTY_QUANTILE))
        guard.profile.novelty_limit = max(_MIN_NOVELTY_LIMIT, usual + _NOVELTY_MARGIN)
        return guard.widened(held_out)

    def widened(self, records: Iterable[Record]) -> Self:
        profile = self.profile.model_copy()
        seen = self.seen.copy()
        letters = Counter(self.profile.letters)
        for record in records:
            text = _Text(record.state)
            seen[text.grams] = True
            letters.update(text.letters)
            if not text.letters:
                profile.some_have_no_letters = True
            least = len(as_text(record.state[:1])) if record.conversation else text.length
            profile.shortest = min(profile.shortest, least)
            profile.longest = max(profile.longest, text.length)
        profile.letters = dict(letters.most_common())
        return replace(self, profile=profile, seen=seen)

    @classmethod
    def load(cls, profile: StateProfile, folder: Path) -> Self:
        def read(name: str, key: str) -> np.ndarray:
            try:
                return np.asarray(load_file(folder / name)[key])
            except (SafetensorError, OSError, KeyError) as error:
                raise Checkpoint(folder).damaged(f"{name}: {error}") from None

        seen = np.unpackbits(read(NGRAMS, "seen"), count=2**_BITS).view(bool)
        topics = profile.topics
        has_prototypes = topics and (topics.limit is not None or (folder / TOPICS).is_file())
        return cls(profile, seen, read(TOPICS, "prototypes") if has_prototypes else None)

    def save_arrays(self, folder: Path) -> None:
        """Writes the n-grams and prototypes. The profile goes in the manifest, which is written next."""
        files = {NGRAMS: {"seen": np.packbits(self.seen)}}
        if self.prototypes is not None:
            files[TOPICS] = {"prototypes": self.prototypes}
        for name, arrays in files.items():
            scratch = folder / f".{name}"
            scratch.write_bytes(save(arrays))
            scratch.replace(folder / name)

    def warnings(self, state: Any, vector: np.ndarray | None = None) -> list[StateWarning]:
        """Without the state's `vector`, its topic is not judged."""
        text = _Text(state)
        profile = self.profile
        warnings = []
        enough = max(1, min(_KNOWN_LETTERS, _KNOWN_SHARE * sum(profile.letters.values())))
        strange = [script for script in text.letters if profile.letters.get(script, 0) < enough]
        num_strange = sum(text.letters[script] for script in strange)
        share = num_strange / max(1, sum(text.letters.values()))
        if share >= 0.5 or (share >= 0.1 and num_strange >= 4):
            message = f"{share:.0%} of its letters are in an unfamiliar script: {', '.join(sorted(strange))}."
            warnings.append(StateWarning(type="script", message=message))
        else:
            novelty = text.novelty(self.seen)
            limit = profile.novelty_limit
            if novelty > limit:
                message = f"Its wording is unfamiliar: novelty {novelty:.2f}, limit {limit:.2f}."
                warnings.append(StateWarning(type="novelty", message=message))
        if not profile.shortest / 3 <= text.length <= 1.5 * profile.longest + 20:
            message = (
                f"It has {text.length:,} characters, where the model's own states have "
                f"{profile.shortest:,} to {profile.longest:,}."
            )
            warnings.append(StateWarning(type="length", message=message))
        elif not (text.letters or profile.some_have_no_letters):
            warnings.append(StateWarning(type="novelty", message="It has no letters."))
        least = profile.topics.limit if profile.topics else None
        if least is not None and vector is not None and self.prototypes is not None:
            likeness = float((self.prototypes @ vector).max())
            if likeness < least:
                message = f"Its topic is unfamiliar: likeness {likeness:.2f}, limit {least:.2f}."
                warnings.append(StateWarning(type="off_topic", message=message))
        return [warning for warning in warnings if warning.type not in profile.silenced]
