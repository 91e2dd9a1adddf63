"""What a words tier knows of its training rows' words and pairs: which are familiar, and what each means.

Shapes: N rows, H hashes, V words and pairs, E the width of a sentence encoder's vectors.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse

from branchwise.model.engine import EncodeStates
from branchwise.model.words import GROUP_BITS, FeatureGroup, hash_states
from branchwise.quality.inputs import DenseInputs
from branchwise.quality.members import BlendMember, MemberFit

# With more, a strange word would often have the hash of a familiar one.
MAX_FAMILIAR = 2**16
# The encoder reads each one as a text.
MAX_ENCODED = 2**15
_WORD = re.compile(r"[^\W_]+|\S")


class Vocabulary:
    """A training row is measured without its own part in the counts, as a new state would be."""

    def __init__(self, texts: Sequence[str], words_NH: sparse.csr_array, encode: EncodeStates | None) -> None:
        """`words_NH` has the texts' `FeatureGroup.WORDS`."""
        self._distinct = {text: row for row, text in enumerate(texts)}
        self._words_NH = words_NH
        self._encode = encode
        self._counts_H = np.bincount(words_NH[list(self._distinct.values())].indices, minlength=2**GROUP_BITS)

    def _find_min_count(self, limit: int) -> int:
        return 1 + int(np.sort(self._counts_H)[-limit])

    def find_familiar(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns which hashes are familiar, and their share and their count in each row."""
        min_count = max(2, self._find_min_count(MAX_FAMILIAR))
        squares_NH = self._words_NH.power(2)
        squares_NH.data *= self._counts_H[squares_NH.indices] > min_count
        return self._counts_H >= min_count, squares_NH.sum(1), (squares_NH > 0).sum(1)

    def _spell(self, min_count: int) -> dict[int, str]:
        """Returns the word or the pair behind each hash that so many rows have."""
        counts: Counter[str] = Counter()
        for text in self._distinct:
            words = _WORD.findall(text.casefold())
            counts.update({*words, *map(" ".join, pairwise(words))})
        texts = sorted(
            (text for text, count in counts.items() if count >= min_count), key=lambda t: (len(t), t)
        )
        rows, hashes, _ = hash_states(texts, [{}] * len(texts), [FeatureGroup.WORDS])[FeatureGroup.WORDS]
        # A pair has its words' hashes too, but they are shorter and so have come before it.
        distinct, firsts = np.unique(hashes, return_index=True)
        return {hashed: texts[row] for hashed, row in zip(distinct.tolist(), rows[firsts], strict=True)}

    @cached_property
    def _meanings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """The hashes that have a vector, those vectors (V, E), and each row's sum of them (N, E)."""
        min_count = self._find_min_count(MAX_ENCODED)
        if not (self._encode and (spelled := self._spell(min_count))):
            return None
        hashes_V = np.array(list(spelled))
        counts_V = self._counts_H[hashes_V]
        vectors_VE = self._encode(list(spelled.values()))
        rarities_V1 = 1 + np.log(len(self._distinct) / (1 + counts_V[:, None]))
        vectors_VE = ((vectors_VE - vectors_VE.mean(0)) * rarities_V1).astype(np.float32)
        is_shared_V = counts_V > min_count
        return hashes_V, vectors_VE, self._words_NH[:, hashes_V[is_shared_V]] @ vectors_VE[is_shared_V]

    def fit_meanings(self, fit: MemberFit) -> list[BlendMember]:
        """Fits a member on the sums of the words' vectors, so that like words share what is learned.

        That is linear in the words, so it becomes a weight for each hash, and needs no encoder in use.
        """
        if not self._meanings:
            return []
        hashes_V, vectors_VE, sums_NE = self._meanings
        inputs = DenseInputs(torch.from_numpy(sums_NE[fit.rows.indices]), fit.rows.is_training_N)
        name, logits_NFK, change = fit.fit_member("meanings", inputs)
        by_hash = change._replace(
            vectors_DK=change.vectors_DK[:0],
            hashes_F=torch.from_numpy(hashes_V),
            weights_FK=torch.from_numpy(vectors_VE) @ change.vectors_DK,
        )
        return [BlendMember(name, logits_NFK, by_hash)]
