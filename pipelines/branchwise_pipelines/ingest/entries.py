"""The work done on each row: it becomes an entry, which holds a checked record or says why it has none."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import pyarrow

from branchwise.contract.content import as_text
from branchwise.contract.records import Record, stable_hash
from branchwise.contract.requests import Score
from branchwise.datasets import SPLITS
from branchwise.errors import InputError
from branchwise_pipelines.columns import Values
from branchwise_pipelines.ingest.splits import assign_split, is_sampled
from branchwise_pipelines.mapping.mapper import Mapper
from branchwise_pipelines.reading.inputs import Input
from branchwise_pipelines.reading.row import Row
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.source import Source

Entry = dict[str, Any]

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
        ("shortened", pyarrow.bool_()),
        ("labels", pyarrow.string()),
        ("clues", pyarrow.string()),  # all so far, whenever a row adds one
        ("item", pyarrow.int64()),  # what a rater rated
    ]
)


class Measure(Protocol):
    def __call__(self, record: Record) -> tuple[int, bool]:
        """Its tokens, and whether it had to be shortened."""


def as_table(entries: Iterable[Entry]) -> pyarrow.Table:
    return pyarrow.Table.from_pylist(list(entries), SCHEMA)


def stored_fields(record: Record, source: Source) -> Entry:
    labels = []
    for name, question in record.questions.items():
        gold, mapping = question.gold(), source.questions.get(name)
        if question.feedback and not question.is_labelled:
            label = f"(action was {'right' if question.feedback.outcome >= 0.5 else 'wrong'})"
        elif mapping and mapping.criteria_from:
            label = f"position {gold}"
        else:
            label = (
                as_text(question.criteria[gold]) if isinstance(question, Score) else question.outcomes[gold]
            )
        labels.append((record.task, name, label))
    return {"record": record.as_json(), "labels": json.dumps(labels)}


class EntryMaker:
    def __init__(self, recipe: Recipe, inputs: Sequence[Input]) -> None:
        self._splits, self._inputs = recipe.splits, inputs
        self.mappers = [Mapper(recipe, source) for source in recipe.sources]
        self._filled = [{part.split for part in inputs if part.source == n} for n in range(len(self.mappers))]

    def entries(self, index: int, rows: Iterable[Row], measure: Measure) -> Iterator[Entry]:
        part = self._inputs[index]
        mapper = self.mappers[part.source]
        mapper.clues.clear()
        for row in rows:
            known = len(mapper.clues)
            entry: Entry = {"source": part.source, "file": part.name, "file_index": index, "line": row.line}
            try:
                values = mapper.values(row)
                entry |= {"fate": "filtered"} if values is None else self._kept(part, mapper, values, measure)
            except InputError as error:
                entry |= {"fate": "rejected", "reason": mapper.reason(error, row)}
            yield entry | {"clues": json.dumps(list(mapper.clues)) if len(mapper.clues) > known else None}

    def _kept(self, part: Input, mapper: Mapper, values: Values, measure: Measure) -> Entry:
        record, source = mapper.record(values), mapper.source
        # Both before shortening, so that a new limit moves no row and merges no two items.
        split = assign_split(record, part.split, self._filled[part.source], source, self._splits)
        if split in source.sample and not is_sampled(record, source.sample[split]):
            return {"fate": "filtered"}
        item = None
        if source.one_row_per_rater:
            asked = [question.asked(values) for question in mapper.questions.values()]
            item = stable_hash(json.dumps([part.source, part.split, record.group, record.state, asked]))
        tokens, shortened = measure(record)
        return {
            "fate": "kept",
            "split": SPLITS.index(split),
            "tokens": tokens,
            "shortened": shortened,
            "state_hash": record.state_hash(),
            "group_hash": None if record.group is None else record.split_hash(),
            "item": item,
            **stored_fields(record, source),
        }
