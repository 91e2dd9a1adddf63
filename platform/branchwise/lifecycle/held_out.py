"""Which held-out rows have already chosen something of a model, and which are kept for its promises."""

import base64
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import get_args

import numpy as np

from branchwise.contract.hashing import stable_hash
from branchwise.contract.records import Record, SourcedRecords
from branchwise.formats.dataset import Split, load_record
from branchwise.formats.manifest import FittedPart
from branchwise.lifecycle.records import STORED_RECORDS, find_dataset, gate_records, labelled_only
from branchwise.loading.resolve import ResolvedModel


def _hash_rows(records: Iterable[tuple[str, Record]]) -> set[int]:
    """Returns short hashes of the states and the groups. A collision only costs a promise one row."""
    return {key % 2**32 for _, record in records for key in (record.state_hash(), record.split_hash())}


def _read_own_split(model: ResolvedModel, split: Split) -> SourcedRecords:
    """Returns a split of the data set that it trained on, if the storage has that."""
    dataset = find_dataset(model.manifest.lineage.dataset)
    return labelled_only(dataset.download().records(split)) if dataset else []


def _read_drawn_test(model: ResolvedModel) -> SourcedRecords:
    """Returns test rows from its training files. A test file stays apart, so that it can check a promise."""
    found = find_dataset(model.manifest.lineage.dataset)
    if not (found and found.manifest().counts["test"]):
        return []
    dataset, origin = found.download(), ["source", "file"]
    files = dataset.table("train", origin).group_by(origin).aggregate([])
    drawn = dataset.table("test").join(files, origin, join_type="left semi")
    rows = drawn.sort_by("state_hash").slice(0, STORED_RECORDS).to_pylist()
    return labelled_only((f"{row['file']}, line {row['line']}", load_record(row["record"])) for row in rows)


def _list_fitted(model: ResolvedModel, part: FittedPart) -> set[int]:
    """Returns the rows that chose that part. The manifest lists them only once they differ from its run's."""
    if (text := model.manifest.fitted_states.get(part)) is not None:
        return set(np.frombuffer(base64.b64decode(text), "<u4").tolist())
    if part == "weights":
        return _hash_rows([*_read_own_split(model, "validation"), *gate_records(model)])
    return _hash_rows(_read_own_split(model, "calibration")) if part == "calibration" else set()


def note_fitted(
    model: ResolvedModel, part: FittedPart, records: SourcedRecords, freed: SourcedRecords = ()
) -> ResolvedModel:
    """Notes that these rows choose that part, which no longer rests on those that are `freed`."""
    before = _list_fitted(model, part)
    after = (before - _hash_rows(freed)) | _hash_rows(records)
    if after == before:
        return model
    text = base64.b64encode(np.array(sorted(after), "<u4").tobytes()).decode()
    states: Mapping[FittedPart, str] = model.manifest.fitted_states | {part: text}
    return model.with_manifest(fitted_states=states)


def forget_escalation(model: ResolvedModel) -> ResolvedModel:
    states = model.manifest.fitted_states
    return model.with_manifest(fitted_states={part: states[part] for part in states if part != "escalation"})


def find_unused(model: ResolvedModel, records: SourcedRecords) -> list[bool]:
    """Returns whether each record chose nothing of the model, nor of the one that it escalates to."""
    models = filter(None, (model, model.larger()))
    fitted = {key for each in models for part in get_args(FittedPart) for key in _list_fitted(each, part)}
    trained = model.states_known_to_either()
    return [fitted.isdisjoint(_hash_rows([pair])) and not pair[1].is_among(trained) for pair in records]


def read_own_records(model: ResolvedModel) -> SourcedRecords:
    """Returns the rows that its run held out and that chose nothing, and those that it keeps for the gate."""
    kept = [*_read_own_split(model, "calibration"), *_read_drawn_test(model)]
    return [*compress(kept, find_unused(model, kept)), *gate_records(model)]


def _draw_sixth(record: Record) -> int:
    return stable_hash(f"promise {record.split_hash()}") % 6


def is_set_aside(record: Record) -> bool:
    """Whether promises get the row. They get two groups in three, since they need more than a temperature."""
    return _draw_sixth(record) >= 2


def is_for_escalation(record: Record) -> bool:
    """Whether it is in the half of those rows that a pair's accuracy gets, beside other promises."""
    return _draw_sixth(record) % 2 == 0


def set_aside(
    model: ResolvedModel, records: SourcedRecords, part: FittedPart, takes_all: bool = False
) -> tuple[ResolvedModel, SourcedRecords, SourcedRecords]:
    """Returns the model, the records that are to choose that part of it, and those kept for its promises."""
    rest, promised = records, []
    escalation = model.manifest.escalation
    if model.manifest.promises or (escalation and escalation.accuracy):
        others = [pair for pair in records if not (takes_all or is_set_aside(pair[1]))]
        if others or takes_all:
            rest, promised = others, [pair for pair in records if takes_all or is_set_aside(pair[1])]
    # What chose the weights is never undone.
    return note_fitted(model, part, rest, () if part == "weights" else promised), rest, promised
