"""The work done on each row: it becomes an entry, which holds a checked record or says why it has none."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow
from pydantic_core import to_json

from branchwise.artifacts.erasures import Erasures
from branchwise.contract.hashing import stable_hash
from branchwise.contract.json import as_text, is_unicode
from branchwise.contract.records import LabelledQuestion, Record
from branchwise.contract.requests import Score
from branchwise.errors import InputError
from branchwise.formats.dataset import SPLITS, Split
from branchwise.rows.columns import Values
from branchwise.rows.row import Row
from branchwise.rows.source import Source
from branchwise.storage.location import Location
from branchwise_pipelines.decision_log.source import ONLY_TRAINS, LoggedDecisions
from branchwise_pipelines.ingest.reviews import read_reviews
from branchwise_pipelines.ingest.splits import (
    draw_split,
    is_sampled,
    overlap_keys,
    reviewed_shares,
    split_shares,
)
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.files import DataFile
from branchwise_pipelines.tables.inputs import Input
from branchwise_pipelines.tables.mapping.mapper import MAX_KNOWN_ANSWERS, Mapper

RowEntry = dict[str, Any]

NO_REAL_LABEL = "(no real label)"

STORED = pyarrow.schema(
    {
        "source": pyarrow.int64(),
        "file": pyarrow.string(),
        "file_index": pyarrow.int64(),
        "line": pyarrow.int64(),
        "tokens": pyarrow.int64(),
        "state_hash": pyarrow.int64(),
        # JSON text: as an Arrow struct its options would lose their order.
        "record": pyarrow.large_string(),
    }
)
SCHEMA = pyarrow.schema(
    [
        *STORED,
        ("fate", pyarrow.string()),  # kept, filtered, rejected or merged
        ("reason", pyarrow.string()),
        ("split", pyarrow.int8()),  # its position in SPLITS
        ("group_hash", pyarrow.int64()),
        ("overlap_hash", pyarrow.int64()),
        ("is_table_row", pyarrow.bool_()),  # its state has no text, only short cells
        ("shortened", pyarrow.bool_()),
        ("is_erased", pyarrow.bool_()),  # filtered, since its request was erased from a log
        ("labels", pyarrow.string()),
        ("observations", pyarrow.string()),  # all so far, whenever a row adds one
        ("item", pyarrow.int64()),  # what a rater rated
        # For stratified splits: the hash of what stays together, and each split's share as JSON.
        ("unit", pyarrow.int64()),
        ("shares", pyarrow.string()),
        ("is_taught", pyarrow.bool_()),  # a teacher has answered one of its questions, or is to
        ("reviewed", pyarrow.int64()),  # the hash under which a review sheet answered it
        ("review_fault", pyarrow.string()),
        ("unlabelled", pyarrow.large_string()),  # as JSON, the state of a row that is filtered for no label
    ]
)


Measure = Callable[[Record, Hashable], tuple[int, bool]]
"""Holds a record to the token limit, as `Truncator.measure` does."""


def as_table(entries: Iterable[RowEntry]) -> pyarrow.Table:
    return pyarrow.Table.from_pylist(list(entries), SCHEMA)


def stored_fields(record: Record, source: Source) -> RowEntry:
    labels = []
    for name, question in record.questions.items():
        gold = question.gold()
        mapping = source.questions.get(name)
        if question.taught_by:
            label = NO_REAL_LABEL
        elif question.feedback and not question.is_labelled:
            label = f"(action was {'right' if question.feedback.outcome >= 0.5 else 'wrong'})"
        elif mapping and mapping.criteria_from:
            label = f"position {gold}"
        elif isinstance(question, Score):
            label = as_text(question.criteria[gold])
        else:
            label = question.outcomes[gold]
        labels.append((record.task, name, label))
    is_taught = any(question.taught_by for question in record.questions.values())
    return {"record": record.as_json(), "labels": json.dumps(labels), "is_taught": is_taught}


def find_erasures(inputs: Sequence[Input]) -> Erasures:
    """Returns the erased requests, if any of the files may hold a log's records. A log skips its own."""
    files = [part.origin for part in inputs if isinstance(part.origin, DataFile) and part.wanted.others]
    folders = {Location(file.path).parent for file in files if file.filesystem.type_name == "local"}
    return Erasures.load(folders) if files else Erasures()


def _measure_state(record: Record, split: Split, measure: Measure, questions_key: Hashable) -> RowEntry:
    tokens, shortened = measure(record, questions_key)
    fields = {"split": SPLITS.index(split), "tokens": tokens, "shortened": shortened}
    return {**fields, "state_hash": record.state_hash(), **overlap_keys(record)}


def _is_plain(source: Source) -> bool:
    """Whether a row's state and its answers are all that its entry depends on."""
    extras = source.conversation or source.group or source.time or source.weight or source.slices
    return not (extras or source.sample or source.one_row_per_rater or source.decisions)


class _Precedent:
    """A kept row of a plain source. Later rows with the same answers redo only what their text decides."""

    def __init__(
        self, record: Record, shares: dict[Split, float], questions_key: Hashable, entry: RowEntry
    ) -> None:
        self._record = record
        self._shares = shares
        self._questions_key = questions_key
        self._entry = entry
        record.state = ""
        self._before, _, self._after = record.as_json().partition('""')  # the state is the first field

    def with_text(self, text: str, measure: Measure) -> RowEntry:
        record = self._record
        record.state = text
        entry = self._entry.copy()
        if "unit" in entry:
            entry["unit"] = record.split_hash()
        entry |= _measure_state(record, draw_split(record, self._shares), measure, self._questions_key)
        entry["record"] = f"{self._before}{to_json(record.state).decode()}{self._after}"
        return entry


class EntryMaker:
    def __init__(self, recipe: Recipe, inputs: Sequence[Input]) -> None:
        self._splits = recipe.splits
        self._inputs = inputs
        self._has_teacher = bool(recipe.teacher)
        self._erasures = find_erasures(inputs)
        for part in inputs:
            if isinstance(part.origin, LoggedDecisions):
                _ = part.origin.survey  # here, since a worker may not reach the registry or the user
        self.reviews = read_reviews(recipe)
        self._renames = recipe.label_map
        self.mappers = [Mapper(recipe, source) for source in recipe.sources]
        alters_records = recipe.redact or self.reviews
        self._are_plain = [not alters_records and _is_plain(source) for source in recipe.sources]
        self._precedents: dict[tuple[int, Split], dict[str | None, _Precedent]] = defaultdict(dict)
        self._filled = [
            {part.split for part in inputs if part.source == number} for number in range(len(self.mappers))
        ]

    def entries(self, index: int, rows: Iterable[Row], measure: Measure) -> Iterator[RowEntry]:
        part = self._inputs[index]
        mapper = self.mappers[part.source]
        mapper.observations.clear()
        origin = {"source": part.source, "file": part.name, "file_index": index}
        for row in rows:
            known = len(mapper.observations)
            entry: RowEntry = dict(origin, line=row.line)
            try:
                entry["is_erased"] = self._erasures.covers(row.values, part.name)
                values = None if entry["is_erased"] else mapper.values(row)
                if values is None:
                    entry["fate"] = "filtered"
                else:
                    entry |= self._make_entry(part, mapper, row, values, measure)
            except InputError as error:
                entry |= {"fate": "rejected", "reason": mapper.reason(error, row)}
            has_new = len(mapper.observations) > known
            entry["observations"] = json.dumps(list(mapper.observations)) if has_new else None
            yield entry

    def _make_entry(
        self, part: Input, mapper: Mapper, row: Row, values: Values, measure: Measure
    ) -> RowEntry:
        key = mapper.find_answer_key(values)
        request_id = row.values.get("x_request_id")
        may_be_like_others = self._are_plain[part.source] and request_id is None
        precedents = self._precedents[part.source, part.split]
        if may_be_like_others and key in precedents:
            state = mapper.state(values)
            if isinstance(state, str) and is_unicode(state):
                return precedents[key].with_text(state, measure)
        record = mapper.record(values, key)
        if isinstance(request_id, str):  # even if a function dropped it
            record.x_request_id = request_id
        review = self.reviews.get(record.state_hash()) if self.reviews else None
        fields: RowEntry = {}
        if review and review.match(record):
            fields["reviewed"] = record.state_hash()
            try:
                review.apply(record, self._renames)
            except InputError as error:
                return {"fate": "filtered", "review_fault": str(error), **fields}
        else:
            review = None
        source = mapper.source
        unanswered = [name for name, asked in record.questions.items() if asked.is_unanswered]
        if unanswered and not self._has_teacher:
            if len(unanswered) == len(record.questions):
                return {"fate": "filtered", **self._unlabelled_fields(part, source, record, measure)}
            for name in unanswered:
                del record.questions[name]
        # Both before shortening, so that a new limit moves no row and merges no two items.
        shares = split_shares(record, part.split, self._filled[part.source], source, self._splits)
        part_of_sheet = review.part if review else None
        if source.decisions and values.get(ONLY_TRAINS):
            part_of_sheet = "teach"
        if part_of_sheet and not self._splits.from_time:
            shares = reviewed_shares(part_of_sheet, record, shares)
        split = draw_split(record, shares)
        if not review and split in source.sample and not is_sampled(record, source.sample[split]):
            return {"fate": "filtered"}
        if source.one_row_per_rater:
            asked = [question.asked(values) for question in mapper.questions.values()]
            rated = [part.source, part.split, record.group, record.state, asked]
            fields["item"] = stable_hash(json.dumps(rated))
        training_share = 1 - sum(shares.values())
        if self._splits.stratify and training_share and part_of_sheet in (None, "check"):
            in_order = [shares.get(name, training_share * (name == "train")) for name in SPLITS]
            fields |= {"unit": record.split_hash(), "shares": json.dumps(in_order)}
        questions_key = self._find_questions_key(part, record)
        entry = {"fate": "kept", **fields, **_measure_state(record, split, measure, questions_key)}
        entry |= stored_fields(record, source)
        if key and may_be_like_others and len(precedents) < MAX_KNOWN_ANSWERS:
            precedents[key] = _Precedent(record, shares, questions_key, entry)
        return entry

    def _find_questions_key(self, part: Input, record: Record) -> Hashable:
        return (part.source, *record.questions) if self.mappers[part.source].has_fixed_questions else None

    def _unlabelled_fields(self, part: Input, source: Source, record: Record, measure: Measure) -> RowEntry:
        """Returns the state, if training may read it. One that may be a logged request could be erased."""
        if source.questions and not record.x_request_id:
            with suppress(InputError):  # it makes no record, so it is no bad row either
                shares = split_shares(record, part.split, self._filled[part.source], source, self._splits)
                if sum(shares.values()) < 1 and is_sampled(record, source.sample.get("train", 1)):
                    measure(record, self._find_questions_key(part, record))
                    state = json.dumps(record.state, ensure_ascii=False)
                    return {"split": SPLITS.index("train"), "unlabelled": state, **overlap_keys(record)}
        return {}


def merge_ratings(entries: Iterable[RowEntry], sources: Sequence[Source]) -> Iterator[RowEntry]:
    """Yields each rated item with the position and other fields of its first row, and the rest as merged."""
    ordered = sorted(entries, key=lambda entry: (entry["file_index"], entry["line"]))
    items: dict[int, list[RowEntry]] = defaultdict(list)
    for entry in ordered:
        if entry["fate"] == "kept":
            items[entry["item"]].append(entry)
    for entry in ordered:
        if entry["fate"] != "kept":
            yield entry
        elif (ratings := items[entry["item"]])[0] is entry:
            tokens = max(rating["tokens"] for rating in ratings)
            yield entry | {"tokens": tokens} | stored_fields(_merged(ratings), sources[entry["source"]])
        else:
            yield entry | {"fate": "merged", "split": None, "record": None, "unit": None}


def _merged(ratings: Sequence[RowEntry]) -> Record:
    """Returns one record in which each rater has one vote a question, however many options they marked."""
    records = [Record.model_validate_json(rating["record"]) for rating in ratings]
    questions: dict[str, LabelledQuestion] = {}
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for name, question in record.questions.items():
            questions.setdefault(name, question)
            votes[name].update(dict(zip(question.outcomes, question.distribution(), strict=True)))
    for name, question in questions.items():
        question.label = None
        if any(votes[name].values()):
            question.taught_by = None
        question.target = dict(+votes[name]) or None
    return records[0].model_copy(update={"questions": questions})
