"""The step of ingest that answers the questions without a label. It changes no row's split."""

import hashlib
import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import ray

from branchwise.contract.hashing import content_key
from branchwise.contract.records import LabelledQuestion, Record
from branchwise.contract.redaction import Redactor
from branchwise.errors import InputError
from branchwise.formats.dataset import SPLITS
from branchwise.formats.manifest import UNCALIBRATED
from branchwise.formats.teacher_answers import make_answer_key
from branchwise.quality.truth import MIN_REAL_LABELS
from branchwise_pipelines.cluster.small_data import SmallData
from branchwise_pipelines.ingest.entries import RowEntry, as_table, stored_fields
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.teacher.answerer import Answerer
from branchwise_pipelines.teacher.asking import Answers, Taught, WarnedAnswer, ask, fit_teacher, read_logits

# The labelled records that an uncalibrated teacher is also asked about.
MAX_TO_CALIBRATE = 200
MIN_WEIGHT = 0.02
_TRAIN, _VALIDATION, _CALIBRATION = map(SPLITS.index, ("train", "validation", "calibration"))
_MAX_NAMED = 10

logger = logging.getLogger(__name__)


class TaughtEntries(NamedTuple):
    """The entries with every question answered or left out."""

    entries: list[Any]
    counts: dict[str, int]
    """How many questions each teacher answered."""
    digest: str
    """Changes with what the recipe's teacher said."""


def _read_blocks(datasets: Sequence[Any]) -> Iterator[list[RowEntry]]:
    return (ray.get(block).to_pylist() for data in datasets for block in data.to_arrow_refs())


def _list_kept(datasets: Sequence[Any]) -> Iterator[RowEntry]:
    return (entry for block in _read_blocks(datasets) for entry in block if entry["fate"] == "kept")


def _parse_record(entry: RowEntry) -> Record:
    return Record.model_validate_json(entry["record"])


def _keep_questions(record: Record, names: Sequence[str]) -> Record:
    return record.model_copy(update={"questions": {name: record.questions[name] for name in names}})


def _keep_real_labels(record: Record) -> Record:
    return _keep_questions(record, [name for name, asked in record.questions.items() if asked.has_real_label])


def _is_all_taught(record: Record) -> bool:
    return all(question.taught_by for question in record.questions.values())


class _Teaching:
    """What the real labels and the teacher say, gathered in passes over the entries."""

    def __init__(self, datasets: Sequence[Any], recipe: Recipe, teacher: Answerer | None) -> None:
        self._recipe = recipe
        self._real: dict[tuple[int, str], LabelledQuestion] = {}
        self._answers: Answers = {}
        self._calibration = UNCALIBRATED
        self.taught: Counter[str] = Counter()
        self._warnings: dict[str, set[str]] = defaultdict(set)
        self._guessed: Counter[str] = Counter()

        taught_states = {entry["state_hash"] for entry in _list_kept(datasets) if entry["is_taught"]}
        in_training: Counter[bool] = Counter()
        for entry in _list_kept(datasets):
            record = _parse_record(entry) if entry["state_hash"] in taught_states else None
            if entry["split"] == _TRAIN:
                in_training[bool(record and _is_all_taught(record))] += 1
            if record:
                real = _keep_real_labels(record).questions.values()
                self._real |= {(entry["state_hash"], content_key(question)): question for question in real}
        self._weight = 1.0
        if in_training[True] and in_training[False]:
            self._weight = min(1.0, max(MIN_WEIGHT, in_training[False] / in_training[True]))
        if teacher:
            self._weight = teacher.settings.weight or self._weight
            self._ask(teacher, datasets)

    def _apply_real_labels(self, entry: RowEntry) -> Record:
        """Returns the entry's record, with the real labels that other rows have for its state."""
        record = _parse_record(entry)
        for name, question in record.questions.items():
            if question.taught_by and (real := self._real.get((entry["state_hash"], content_key(question)))):
                answer = {"label": real.label, "target": real.target, "taught_by": None}
                record.questions[name] = question.model_copy(update=answer)
        return record

    def _ask(self, teacher: Answerer, datasets: Sequence[Any]) -> None:
        records = (self._apply_real_labels(entry) for entry in _list_kept(datasets) if entry["is_taught"])
        unanswered = [
            _keep_questions(record, names)
            for record in records
            if (names := [name for name, question in record.questions.items() if question.is_unanswered])
        ]
        if not unanswered:
            return
        labelled = [] if teacher.is_calibrated else _pick_calibration(datasets)
        self._answers = ask(teacher, [*labelled, *unanswered])
        if not teacher.is_calibrated:
            self._calibration = fit_teacher(labelled, self._answers)

    def answered(self, entry: RowEntry) -> RowEntry:
        if not (entry["fate"] == "kept" and entry["is_taught"]):
            return entry
        record = self._apply_real_labels(entry)
        dropped = entry | dict.fromkeys(("split", "record"))
        for name, question in list(record.questions.items()):
            if not question.is_unanswered:
                continue
            answer = self._answers[make_answer_key(record.state, question)]
            if isinstance(answer, str):
                reason = Redactor(self._recipe.redact, never_fails=True).text(answer)
                return dropped | {"fate": "rejected", "reason": f"the teacher gave no answer. {reason}"}
            if isinstance(answer, WarnedAnswer):
                self._guessed[name] += 1
                self._warnings[name].update(answer.warnings)
                del record.questions[name]
                continue
            temperature = self._calibration.get_temperature(question.type, len(question.outcomes))
            logits = read_logits(answer, question.outcomes) / temperature
            weights = np.exp(logits - logits.max())
            question.target = dict(zip(question.outcomes, (weights / weights.sum()).tolist(), strict=True))
            question.taught_by = answer.teacher
        if not record.questions:
            return dropped | {"fate": "filtered"}
        self.taught.update(question.taught_by for question in record.questions.values() if question.taught_by)
        if _is_all_taught(record) and entry["split"] in (_TRAIN, _VALIDATION):
            record.weight *= self._weight
        return entry | stored_fields(record, self._recipe.sources[entry["source"]])

    def describe_guesses(self) -> str | None:
        if not self._guessed:
            return None
        counts = [
            f"{count:,} to {name!r} ({', '.join(sorted(self._warnings[name]))})"
            for name, count in self._guessed.most_common(_MAX_NAMED)
        ]
        more = ", and more" if len(self._guessed) > _MAX_NAMED else ""
        return (
            f"{self._guessed.total():,} of the teacher's answers were warned of as guesses, so they train "
            f"nothing: {', '.join(counts)}{more}. If you know that it answers these well, set "
            f"teacher.ignore_warnings=[{','.join(sorted(set().union(*self._warnings.values())))}]."
        )

    def digest(self) -> str:
        digest = hashlib.sha256()
        for key, answer in sorted(self._answers.items()):
            said = (answer.teacher, answer.logits.tolist()) if isinstance(answer, Taught) else None
            digest.update(repr((key, said, isinstance(answer, WarnedAnswer))).encode())
        return digest.hexdigest()


def _pick_calibration(datasets: Sequence[Any]) -> list[Record]:
    """Returns records with only their real labels: those of the calibration split, and then of `train`."""
    usable = (entry for entry in _list_kept(datasets) if entry["split"] in (_CALIBRATION, _TRAIN))
    real = (
        (entry["split"] == _TRAIN, entry["state_hash"], record)
        for entry in usable
        if (record := _keep_real_labels(_parse_record(entry))).questions
    )
    records = [record for *_, record in heapq.nsmallest(MAX_TO_CALIBRATE, real, key=lambda entry: entry[:2])]
    return records if sum(len(record.questions) for record in records) >= MIN_REAL_LABELS else []


def teach(datasets: Sequence[Any], recipe: Recipe, teacher: Answerer | None) -> TaughtEntries:
    teaching = _Teaching(datasets, recipe, teacher)
    blocks = (as_table(map(teaching.answered, block)) for block in _read_blocks(datasets) if block)
    entries: Any
    if all(isinstance(data, SmallData) for data in datasets):
        entries = SmallData(list(blocks))
    else:
        entries = ray.data.from_arrow_refs(list(map(ray.put, blocks)))
        entries.context.execution_options.preserve_order = True  # so that rejects are listed in order
    if guesses := teaching.describe_guesses():
        if not any(_list_kept([entries])):
            raise InputError(f"There are no rows to use. {guesses}")
        logger.warning("Warning: %s", guesses)
    return TaughtEntries([entries], dict(teaching.taught), teaching.digest())
