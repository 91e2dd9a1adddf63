"""Texts on many subjects, which show what a words tier would hide from the guard.

A state that the words are sure of has no vector, so its topic is never judged. Where the training rows are
in everyday language and have few answers, the words are sure of almost any text.
"""

import random
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from branchwise.contract.answers import StateWarning
from branchwise.decision.guard import Guard
from branchwise.decision.words import Words, measure_tops
from branchwise.model.engine import EncodeStates

MAX_MISSED_SHARE = 0.03
# Thresholds that are set on the probes miss more of other texts, so they aim far lower.
AIMED_SHARE = 0.005


def draw_probes(lengths: Sequence[int], max_tokens: int) -> list[str]:
    """Returns each model-written sentence, lengthened by others on its subject to one of those lengths."""
    rng = random.Random(0)
    probes = []
    for subject in files(__package__).joinpath("probes.txt").read_text(encoding="utf-8").split("\n\n"):
        sentences = subject.splitlines()
        for start, probe in enumerate(sentences):
            length = rng.choice(lengths)
            for sentence in sentences[start + 1 :] + sentences[:start]:
                if len(probe) + len(sentence) / 2 > length:
                    break
                probe += f" {sentence}"
            probes.append(probe[:max_tokens])  # a token has several characters
    return probes


class OffTopicProbes(NamedTuple):
    """The probes that only a judgement of their topic would flag. Shapes: N of those, T questions."""

    tops_NT: np.ndarray
    """The words' top probabilities."""
    total: int
    """The number of all the probes."""

    @classmethod
    def measure(
        cls, words: Words, guard: Guard | None, encode: EncodeStates | None, probes: Sequence[str]
    ) -> "OffTopicProbes":
        logits_NR, is_familiar_N = words.read(probes)
        flagged: dict[int, list[StateWarning]] = {}
        if guard and encode:
            is_familiar_N[list(guard.check(probes))] = False
            if rows := np.flatnonzero(is_familiar_N).tolist():
                guard.check_topics(rows, encode([probes[row] for row in rows]), flagged)
        return cls(measure_tops(logits_NR, words.counts_T)[list(flagged)], len(probes))

    def find_floor(self, thresholds_T: Sequence[float]) -> float:
        """Returns what every threshold must reach, so that enough of the probes go on to the guard."""
        lowest = np.sort(self.tops_NT[(self.tops_NT >= thresholds_T).all(1)].min(1))[::-1]
        if len(lowest) <= MAX_MISSED_SHARE * self.total:
            return 0.0
        return float(np.nextafter(lowest[int(AIMED_SHARE * self.total)], np.float32(2)))
