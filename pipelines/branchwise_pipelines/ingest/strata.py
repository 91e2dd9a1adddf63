"""Stratified splits: each answer's records are dealt out by the shares, and training gets the first."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow
import pyarrow.compute

from branchwise.formats.dataset import SPLITS

COLUMNS = ["unit", "shares", "labels"]
_TRAIN = SPLITS.index("train")

Answer = tuple[str, ...]
"""A task, a question and a label."""


@dataclass
class _Unit:
    """The records of one group or state, which stay together."""

    shares: str
    answers: set[Answer] = field(default_factory=set)


def deal(*blocks: pyarrow.Table) -> pyarrow.Table:
    """Returns each unit's split. It sees all rows at once, so it takes only COLUMNS."""
    units: dict[int, _Unit] = {}
    for block in filter(len, blocks):
        for row in block.drop_null().to_pylist():
            unit = units.setdefault(row["unit"], _Unit(row["shares"]))
            unit.shares = min(unit.shares, row["shares"])  # whatever order the blocks come in
            unit.answers.update(map(tuple, json.loads(row["labels"])))
    splits = _dealt(units)
    schema = pyarrow.schema({"unit": pyarrow.int64(), "split": pyarrow.int8()})
    return pyarrow.table([list(splits), list(splits.values())], schema=schema)


def _dealt(units: Mapping[int, _Unit]) -> dict[int, int]:
    counts = Counter(answer for unit in units.values() for answer in unit.answers)

    def place(key: int) -> tuple[tuple[int, Answer], int]:
        """A unit belongs to its rarest answer. Among those, its hash puts it in a random order."""
        return min((counts[answer], answer) for answer in units[key].answers), key

    splits = {}
    in_training: set[Answer] = set()
    owed: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(SPLITS))
    for key in sorted(units, key=place):
        unit = units[key]
        debts = owed[unit.shares]
        for position, share in enumerate(json.loads(unit.shares)):
            debts[position] += share
        split = debts.index(max(debts)) if unit.answers <= in_training else _TRAIN
        # What training takes out of turn is forgiven, or the next answer's records would all go elsewhere.
        debts[split] -= 1
        if debts[split] < -1:
            debts[:] = [debt / -debts[split] for debt in debts]
        if split == _TRAIN:
            in_training |= unit.answers
        splits[key] = split
    return splits


def with_splits(entries: pyarrow.Table, dealt: pyarrow.Table) -> pyarrow.Table:
    indices = pyarrow.compute.index_in(entries["unit"], dealt["unit"].combine_chunks())
    splits = pyarrow.compute.coalesce(dealt["split"].take(indices), entries["split"])
    return entries.set_column(entries.schema.get_field_index("split"), "split", splits)
