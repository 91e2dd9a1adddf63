"""The words tier: a linear model of a state's words, which answers before the backbone where it is sure.

Shapes: N states, T the tier's questions, R their outcomes end to end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from branchwise.formats.manifest import WordsTier
from branchwise.model.columns import StateColumn
from branchwise.model.prose import read_prose
from branchwise.model.words import FeatureGroup, WordWeights, hash_in_parts


def measure_tops(logits_NR: np.ndarray, counts_T: np.ndarray) -> np.ndarray:
    """Returns each question's top probability before calibration, so that calibrating moves no answer on."""
    starts_T = counts_T.cumsum() - counts_T
    gaps_NR = logits_NR - np.maximum.reduceat(logits_NR, starts_T, 1).repeat(counts_T, 1)
    return np.asarray(1 / np.add.reduceat(np.exp(gaps_NR, out=gaps_NR), starts_T, 1))


def are_familiar(settings: WordsTier, shares_N: np.ndarray, counts_N: np.ndarray) -> np.ndarray:
    return np.asarray((shares_N >= settings.min_familiar_share) & (counts_N >= settings.min_familiar_count))


@dataclass(frozen=True)
class Words:
    """A version's words tier, with its weights."""

    settings: WordsTier
    weights: WordWeights
    biases_R: np.ndarray
    is_familiar: np.ndarray
    """For each hash of a word or a pair of words, whether several training rows had it."""
    columns: Mapping[str, StateColumn]

    @cached_property
    def counts_T(self) -> np.ndarray:
        return np.array([question.outcomes for question in self.settings.questions])

    @cached_property
    def _thresholds_T(self) -> np.ndarray:
        return np.array([question.threshold for question in self.settings.questions])

    @cached_property
    def _groups(self) -> set[FeatureGroup]:
        return {FeatureGroup.WORDS, *self.weights.groups}

    def read(self, states: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the logits (N, R), and whether each state's words are familiar."""
        logits_NR = np.empty((len(states), len(self.biases_R)), np.float32)
        is_familiar_N = np.empty(len(states), bool)
        texts, columns = read_prose(states, self.columns)
        for part, found in hash_in_parts(texts, columns, self._groups):
            count = len(is_familiar_N[part])
            logits_NR[part] = self.weights.weigh(found, count) + self.biases_R
            rows, hashes, values = found[FeatureGroup.WORDS]
            is_known = self.is_familiar.take(hashes)
            shares = np.bincount(rows, values * values * is_known, count)
            counts = np.bincount(rows, is_known, count)
            is_familiar_N[part] = are_familiar(self.settings, shares, counts)
        return logits_NR, is_familiar_N

    def find_sure(self, logits_NR: np.ndarray) -> np.ndarray:
        """Returns (N, T): whether each answer reaches its question's threshold."""
        return np.asarray(measure_tops(logits_NR, self.counts_T) >= self._thresholds_T)
