"""The labelled records that a model is measured on: a command's DATA, or those that a version keeps."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from branchwise.artifacts.dataset import Dataset, download_records, read_records
from branchwise.artifacts.folds import OutOfFold
from branchwise.artifacts.ref import VersionRef
from branchwise.contract.hashing import content_key
from branchwise.contract.records import LabelledQuestion, Record, SourcedRecords, select_questions
from branchwise.errors import InputError
from branchwise.formats.dataset import Split, load_record
from branchwise.loading.resolve import ResolvedModel
from branchwise.storage.location import storage

if TYPE_CHECKING:
    from branchwise.registry.versions import Registry

HELD_OUT: tuple[Split, ...] = ("calibration", "validation", "test")
STORED_RECORDS = 5000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MappedRows:
    """Records that were made from a user's own file, whose rows the model may well have trained on."""

    name: str
    records: SourcedRecords

    def __str__(self) -> str:
        return self.name


Data = str | Path | MappedRows


def labelled_only(records: Iterable[tuple[str, Record]]) -> SourcedRecords:
    """Drops the questions with only feedback, which names no right answer."""
    return select_questions(records, lambda _, question: question.is_labelled)


def load_records(data: Data, split: Split) -> SourcedRecords:
    given = data.records if isinstance(data, MappedRows) else [*read_records(download_records(data), split)]
    records = labelled_only(given)
    if left_out := sum(not asked.is_labelled for _, record in given for asked in record.questions.values()):
        logger.warning("Warning: %d questions have only feedback, and are left out.", left_out)
    if not records:
        raise InputError(
            f"{data} holds no labelled records. Give a JSON Lines file, or an ingested {split} split."
        )
    return records


def whole_dataset(data: Data) -> Dataset | None:
    """Returns the data set on this machine, if DATA names one with all its splits."""
    if isinstance(data, MappedRows) or Path(data).is_fifo():
        return None
    dataset, split = Dataset.find(data) or (None, None)
    return Dataset.at(download_records(data)) if dataset and not split else None


def find_dataset(fingerprint: str | None) -> Dataset | None:
    """Returns the data set with that fingerprint, if the storage has it."""
    datasets = storage() / "datasets"
    names = (
        sorted(name for name in datasets.names() if name.endswith(f"-{fingerprint}")) if fingerprint else []
    )
    return Dataset(datasets / names[0]) if names else None


def unseen(records: SourcedRecords, seen: set[int]) -> SourcedRecords:
    return [(place, record) for place, record in records if not record.is_among(seen)]


def read_out_of_fold(model: ResolvedModel) -> OutOfFold:
    return OutOfFold.read(model.checkpoint) if model.checkpoint else OutOfFold()


def make_fairness_test(model: ResolvedModel) -> Callable[[Record, LabelledQuestion], bool]:
    """Returns whether the model can be judged on a question: it is new, or has a cross-validated answer."""
    trained, out_of_fold = model.trained_states(), read_out_of_fold(model)
    larger = model.larger()
    known_to_larger = larger.trained_states() if larger else set()

    def is_fair(record: Record, question: LabelledQuestion) -> bool:
        if known_to_larger and record.is_among(known_to_larger):
            return False
        return bool(out_of_fold.find(record, question)) or not record.is_among(trained)

    return is_fair


def fair_records(records: SourcedRecords, model: ResolvedModel) -> SourcedRecords:
    """Returns the records with only the questions on which the model can be judged."""
    return select_questions(records, make_fairness_test(model))


def cross_validated_records(model: ResolvedModel, dataset: Dataset) -> SourcedRecords:
    """Returns the training records that have cross-validated answers, to stand in for an empty split."""
    states = {state for state, *_ in read_out_of_fold(model).logits}
    if not (states and dataset.manifest().counts["train"]):
        return []
    table = dataset.table("train", ["file", "state_hash"])
    rows = [row for row, state in enumerate(table["state_hash"].to_pylist()) if state in states]
    places = (f"{table['file'][row]}, line {table['line'][row]}" for row in rows)
    records = zip(places, map(load_record, dataset.take("train", rows)), strict=True)
    return fair_records(labelled_only(records), model)


def held_out_records(dataset: Dataset, split: Split, seen: set[int]) -> SourcedRecords:
    """Returns the split's labelled records, without the states that the model, or its parent, has seen."""
    return unseen(labelled_only(dataset.records(split)), seen)


def calibration_records(model: ResolvedModel, data: Data) -> SourcedRecords:
    """Returns records to fit the model on, on which it must be fair to judge it."""
    dataset = whole_dataset(data)
    is_empty = dataset and not dataset.manifest().counts["calibration"]
    if dataset and is_empty and (stand_ins := cross_validated_records(model, dataset)):
        return stand_ins
    records = load_records(data, "calibration")
    fair = fair_records(records, model)
    whole = {id(record) for _, record in fair}
    repeats = [place for place, record in records if id(record) not in whole]
    if isinstance(data, MappedRows) and 0 < len(repeats) < len(records):
        logger.info(
            "The model trained on %d of these %d rows, which are left out.", len(repeats), len(records)
        )
        return fair
    if repeats:
        raise InputError(
            f"The model or an ancestor trained on {len(repeats):,} of these {len(records):,} states (first: "
            f"{repeats[0]}), so it is overconfident on them. Use held-out records."
        )
    return records


def pooled(records: SourcedRecords, others: SourcedRecords) -> SourcedRecords:
    """Returns the records, and then the others' questions that they lack."""

    def key(record: Record, question: LabelledQuestion) -> tuple[int, str]:
        return record.state_hash(), content_key(question)

    known = {key(record, question) for _, record in records for question in record.questions.values()}
    return [*records, *select_questions(others, lambda record, question: key(record, question) not in known)]


def as_lines(records: SourcedRecords) -> str:
    """Returns the records as JSON Lines. If they are too many, whole groups are chosen by their hashes."""

    def real_ones_first(record: Record) -> tuple[bool, int]:
        return all(question.taught_by for question in record.questions.values()), record.split_hash()

    chosen = sorted((record for _, record in records), key=real_ones_first)[:STORED_RECORDS]
    return "".join(f"{record.as_json()}\n" for record in chosen)


def from_lines(text: str, owner: str) -> SourcedRecords:
    lines = enumerate(filter(None, text.split("\n")), start=1)
    return [(f"{owner}, validation record {number}", load_record(line)) for number, line in lines]


def validation_records(registry: "Registry", uri: str) -> SourcedRecords:
    """Returns the records that a version keeps for the gate."""
    return from_lines(registry.validation_lines(registry.resolve(uri)), uri)


def gate_records(model: ResolvedModel) -> SourcedRecords:
    """Returns the model's validation records, or none if it is not a registered version.

    Those that it trained on are left out once its weights are not those that were cross-validated.
    """
    if not isinstance(model.ref, VersionRef):
        return []
    from branchwise.registry.versions import Registry

    return fair_records(validation_records(Registry(), model.uri), model)
