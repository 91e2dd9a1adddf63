"""A cross-validated checkpoint's answers to its own training rows, each from a fit that had not seen it.

The file holds hashes and logits, and no text. Only a checkpoint with the same weights may inherit it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.contract.hashing import content_hash
from branchwise.contract.records import LabelledQuestion, Record
from branchwise.formats.versioned import StoredFormat

if TYPE_CHECKING:
    from branchwise.quality.predictions import Prediction

OUT_OF_FOLD = "out_of_fold.safetensors"
WORDS_OUT_OF_FOLD = "words_out_of_fold.safetensors"
"""The same for its words tier. The logits of a row that was unfamiliar are NaN."""
OUT_OF_FOLD_FORMAT = StoredFormat("the cross-validated answers")

Key = tuple[int, int, int]
"""A state's hash, a question's hash, and the number of turns read, which is 1 outside a conversation."""


def _sort_outcomes(question: LabelledQuestion) -> list[int]:
    outcomes = question.outcomes
    return sorted(range(len(outcomes)), key=outcomes.__getitem__)


@dataclass(frozen=True)
class OutOfFold:
    """The logits by key, with each question's outcomes in sorted order."""

    logits: dict[Key, np.ndarray] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.logits)

    @classmethod
    def collect(cls, predictions: Iterable["Prediction"]) -> Self:
        """Leaves out a state that several groups have, since another fold may have trained on it."""
        logits: dict[Key, np.ndarray] = {}
        groups: dict[int, set[int]] = {}
        for prediction in predictions:
            state, question = prediction.record.state_hash(), prediction.question
            groups.setdefault(state, set()).add(prediction.group)
            key = state, int(content_hash(question)), prediction.turn or 1
            logits[key] = prediction.logits.float().numpy()[_sort_outcomes(question)]
        return cls({key: row for key, row in logits.items() if len(groups[key[0]]) == 1})

    def find(self, record: Record, question: LabelledQuestion) -> list[np.ndarray] | None:
        """Returns the logits after each of the record's prefixes, in the order of the question's outcomes."""
        if not self.logits:
            return None
        asked = record.state_hash(), int(content_hash(question))
        keys = [(*asked, turn) for turn in range(1, record.num_prefixes + 1)]
        if not all(key in self.logits for key in keys):
            return None
        order = np.argsort(_sort_outcomes(question))
        return [self.logits[key][order] for key in keys]

    def write(self, folder: Path, name: str = OUT_OF_FOLD) -> None:
        tensors = {
            "keys": np.array(list(self.logits), np.int64),
            "ends": np.cumsum([len(row) for row in self.logits.values()]),
            "logits": np.concatenate(list(self.logits.values())),
        }
        (folder / name).write_bytes(save(tensors, {"format_version": str(OUT_OF_FOLD_FORMAT.version)}))

    @classmethod
    def read(cls, checkpoint: Checkpoint, name: str = OUT_OF_FOLD) -> Self:
        if not (checkpoint.folder / name).is_file():
            return cls()
        try:
            with safe_open(checkpoint.folder / name, "numpy") as file:
                OUT_OF_FOLD_FORMAT.readable_version((file.metadata() or {}).get("format_version"))
                keys, ends, logits = map(file.get_tensor, ("keys", "ends", "logits"))
        except (SafetensorError, OSError) as error:
            raise checkpoint.damaged(f"{name}: {error}") from None
        return cls(dict(zip(map(tuple, keys.tolist()), np.split(logits, ends[:-1]), strict=True)))
