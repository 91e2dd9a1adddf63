"""States as hashed features: their words, pairs of words, runs of characters and columns.

It needs numpy alone, and hashes a whole batch at once. Checkpoints hold weights by these hashes, and no
text, so the hashes must never change.
"""

import unicodedata
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

GROUP_BITS = 20
RUN_LENGTHS = (3, 4)
# Two bytes each in a checkpoint, and four in memory.
MAX_WEIGHTS = 2**22
MIN_FEATURES = 2**12
# Hashing takes about 100 bytes for each character, and is quickest within the processor's cache.
_CHARACTERS_AT_A_TIME = 2**14


class FeatureGroup(IntEnum):
    """The kinds of feature. Each has a range of hashes to itself."""

    WORDS = 0
    """Words and pairs of them, whose values in a text have unit length together."""
    RUNS = 1
    """Runs of characters, scaled likewise."""
    PRESENCE = 2
    """Words and pairs again, each worth 1, so that no amount of other text weakens them."""
    COLUMNS = 3


NUM_FEATURES = len(FeatureGroup) << GROUP_BITS

# These are arrays, since on one text numpy takes as long to convert a number as to compute with it.
_MULTIPLIER = np.array(0x9E3779B97F4A7C15, np.uint64)
_MIX_SHIFT, _KEY_SHIFT = np.array(29, np.uint64), np.array(64 - GROUP_BITS, np.uint64)
_ROW_SHIFT, _HASH_MASK = np.array(GROUP_BITS), np.array(2**GROUP_BITS - 1)
_UNKNOWN, _SPACE, _LETTER, _SIGN = (np.array(kind, np.uint8) for kind in range(4))
_ONE = np.array(1, np.float32)

_POWERS = np.cumprod(np.full(32, _MULTIPLIER))
_KINDS = np.zeros(0x110000, np.uint8)
_END = np.ones(1, bool)


class Features(NamedTuple):
    """The features of some states, state after state."""

    rows: np.ndarray
    hashes: np.ndarray
    values: np.ndarray


def count_affordable(num_rows: int) -> int:
    """Returns how many hashed features a model with that many options keeps."""
    return max(MIN_FEATURES, MAX_WEIGHTS // num_rows)


def _classify(codes: np.ndarray) -> np.ndarray:
    """Returns each character's kind. A sign, an emoji or an ideograph is a word by itself."""
    kinds = _KINDS.take(codes)
    if np.count_nonzero(kinds) == len(kinds):
        return kinds
    for code in np.unique(codes[kinds == _UNKNOWN]).tolist():
        character = chr(code)
        is_letter = unicodedata.category(character)[0] in "LMN" and not 0x2E80 <= code < 0xA000
        _KINDS[code] = _SPACE if character.isspace() else _LETTER if is_letter else _SIGN
    return _KINDS.take(codes)


def _fold(text: str) -> str:
    if not text.isascii():
        # Keyboards differ in whether they add this selector to an emoji.
        text = unicodedata.normalize("NFKC", text).replace("\ufe0f", "")
    return f" {' '.join(text.casefold().split())} "


def _find_spans(begins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each span starts, and its length. On one text, `np.diff` is many times slower."""
    bounds = np.concatenate([begins, _END]).nonzero()[0]
    return bounds[:-1], bounds[1:] - bounds[:-1]


def _mix(sums: np.ndarray) -> np.ndarray:
    return (sums ^ (sums >> _MIX_SHIFT)) * _MULTIPLIER


def _to_keys(rows: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """`rows` are already shifted to above a hash's bits."""
    return rows | (hashes >> _KEY_SHIFT)


def _hash_words(codes: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    kinds = _classify(codes.view(np.int64))  # numpy 2.0 takes no unsigned indices
    begins = kinds != _LETTER
    begins[1:] = begins[1:] | begins[:-1]
    starts, lengths = _find_spans(begins)
    offsets = np.arange(len(codes)) - starts.repeat(lengths)
    is_word = kinds[starts] != _SPACE
    words = _mix(np.add.reduceat(codes * _POWERS.take(offsets & 31), starts)[is_word])
    rows = rows[starts[is_word]]
    pairs = _mix(words[:-1] * _MULTIPLIER + words[1:])
    return [_to_keys(rows, words), _to_keys(rows[1:], pairs)[rows[:-1] == rows[1:]]]


def _hash_runs(codes: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    keys = []
    runs = codes * _MULTIPLIER
    for length in range(2, max(RUN_LENGTHS) + 1):
        runs = (runs[:-1] + codes[length - 1 :]) * _MULTIPLIER
        if length in RUN_LENGTHS:
            owners = rows[length - 1 :]
            keys.append(_to_keys(owners, runs)[owners == rows[: len(runs)]])
    return keys


def _distinct(parts: list[np.ndarray], group: FeatureGroup) -> Features:
    keys = np.concatenate(parts).view(np.int64)
    keys.sort()
    firsts, counts = _find_spans(np.concatenate([_END[: len(keys)], keys[1:] != keys[:-1]]))
    values = _ONE + np.log(counts, dtype=np.float32)
    keys = keys.take(firsts)
    rows = keys >> _ROW_SHIFT
    values /= np.sqrt(np.bincount(rows, values * values)).astype(np.float32).take(rows)
    return Features(rows, (keys & _HASH_MASK) | (group << GROUP_BITS), values)


def hash_states(
    texts: Sequence[str], columns: Sequence[Mapping[str, float]], groups: Collection[FeatureGroup]
) -> dict[FeatureGroup, Features]:
    """Returns the features of each of those groups. A text's repeats of one count by their logarithm."""
    folded = list(map(_fold, texts))
    codes = np.frombuffer("".join(folded).encode("utf-32-le"), np.uint32).astype(np.uint64)
    rows = np.arange(0, len(texts) << GROUP_BITS, 1 << GROUP_BITS, dtype=np.uint64).repeat(
        list(map(len, folded))
    )
    words = _distinct(_hash_words(codes, rows), FeatureGroup.WORDS)
    found = {FeatureGroup.WORDS: words}
    if FeatureGroup.RUNS in groups:
        found[FeatureGroup.RUNS] = _distinct(_hash_runs(codes, rows), FeatureGroup.RUNS)
    if FeatureGroup.PRESENCE in groups:
        hashes = words.hashes | (FeatureGroup.PRESENCE << GROUP_BITS)
        found[FeatureGroup.PRESENCE] = Features(words.rows, hashes, np.ones_like(words.values))
    if FeatureGroup.COLUMNS in groups:
        names = np.array([zlib.crc32(name.encode()) for row in columns for name in row], np.int64)
        found[FeatureGroup.COLUMNS] = Features(
            np.repeat(np.arange(len(columns)), list(map(len, columns))),
            (names & _HASH_MASK) | (FeatureGroup.COLUMNS << GROUP_BITS),
            np.array([value for row in columns for value in row.values()], np.float32),
        )
    return {group: found[group] for group in groups}


def hash_in_parts(
    texts: Sequence[str], columns: Sequence[Mapping[str, float]], groups: Collection[FeatureGroup]
) -> Iterator[tuple[slice, dict[FeatureGroup, Features]]]:
    """Does as `hash_states`, for some of the states at a time."""
    step = max(1, _CHARACTERS_AT_A_TIME * len(texts) // (len(texts) + sum(map(len, texts)) or 1))
    for start in range(0, len(texts), step):
        part = slice(start, start + step)
        yield part, hash_states(texts[part], columns[part], groups)


class WordWeights:
    """A row of weights for each of some hashed features. Shapes: N states, F features, R weights."""

    def __init__(self, hashes_F: np.ndarray, weights_FR: np.ndarray) -> None:
        self.hashes_F = hashes_F
        self.weights_FR = weights_FR
        self.groups = list(map(FeatureGroup, np.unique(hashes_F >> GROUP_BITS).tolist()))
        # For each hash its row, or one past the last.
        size = (max(self.groups, default=-1) + 1) << GROUP_BITS
        self._indices = np.full(size, len(hashes_F), np.min_scalar_type(len(hashes_F)))
        self._indices[hashes_F] = np.arange(len(hashes_F))

    def weigh_states(self, texts: Sequence[str], columns: Sequence[Mapping[str, float]]) -> np.ndarray:
        sums_NR = np.zeros((len(texts), self.weights_FR.shape[1]), np.float32)
        for part, found in hash_in_parts(texts, columns, self.groups) if self.groups else ():
            sums_NR[part] = self.weigh(found, len(sums_NR[part]))
        return sums_NR

    def weigh(self, found: Mapping[FeatureGroup, Features], num_states: int) -> np.ndarray:
        """Returns (N, R). A product for each state is quicker than any of numpy's sums over segments."""
        sums_NR = np.zeros((num_states, self.weights_FR.shape[1]), np.float32)
        own_NR = np.empty_like(sums_NR)
        take = self.weights_FR.take
        edges = np.arange(num_states + 1)
        for rows, hashes, values in map(found.__getitem__, self.groups):
            indices = self._indices.take(hashes).astype(np.intp)
            values = values * (indices < len(self.hashes_F))
            for row, (start, end) in enumerate(pairwise(rows.searchsorted(edges).tolist())):
                values[start:end].dot(take(indices[start:end], 0, None, "clip"), own_NR[row])
            sums_NR += own_NR
        return sums_NR
