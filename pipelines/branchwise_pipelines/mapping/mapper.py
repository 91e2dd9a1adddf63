"""One source's rows as labelled records, or as requests to score."""

from functools import partial
from typing import Any

from branchwise.contract.content import validated
from branchwise.contract.records import Record
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Request
from branchwise.errors import InputError
from branchwise.patterns import SlowPatternError
from branchwise_pipelines.columns import MissingColumnError, Values, cell, evaluate, missing_from, text_of
from branchwise_pipelines.mapping.clues import Clues
from branchwise_pipelines.mapping.filters import passes
from branchwise_pipelines.mapping.function import RowFunction
from branchwise_pipelines.mapping.questions import QuestionReader
from branchwise_pipelines.mapping.states import state_of
from branchwise_pipelines.mapping.values import moment, number
from branchwise_pipelines.reading.row import Row
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.source import Source

_REASON_ENDS = 250
# After so many rows on which a pattern ran out of time, the fault is the pattern's.
MOST_SLOW_ROWS = 3


class Mapper:
    def __init__(self, recipe: Recipe, source: Source) -> None:
        self.source = source
        self.function = RowFunction.named(source.function) if source.function else None
        self.clues: Clues = set()
        self._number = partial(number, decimal=source.decimal, clues=self.clues)
        self._sparse_columns = source.sparse_columns
        self.questions = {
            name: QuestionReader(q, self._number, self.clues) for name, q in source.questions.items()
        }
        self.redactor = Redactor(recipe.redact)
        self._reasons_redactor = Redactor(recipe.redact, never_fails=True)
        self._slow_rows = 0
        self._task = recipe.task_of(source)

    def values(self, row: Row, filtered: bool = True) -> Values | None:
        """After the source's function. None where that, or `where`, leaves the row out."""
        if row.fault:
            raise InputError(row.fault)
        if row.may_hide_rows:
            self.clues.add(("quoted rows", str(row.line)))
        values = self.function(row.values) if self.function else row.values
        if values is None:
            return None
        missing = missing_from(values, self._sparse_columns)
        self.clues.update(("column", column) for column in self._sparse_columns if column not in missing)
        values = values | dict.fromkeys(missing)
        return values if not filtered or passes(values, self.source.where, self._number) else None

    def state(self, values: Values) -> Any:
        return state_of(values, self.source, self._number)

    def request(self, values: Values) -> Request:
        if self.questions:
            asked = {name: question.asked(values) for name, question in self.questions.items()}
            values = {"state": self.state(values), "questions": asked}
        request = validated(Request, values)
        self.redactor.apply(request)
        return request

    def record(self, values: Values) -> Record:
        if self.questions:
            state = self.state(values)
            labelled = {name: q for name, reader in self.questions.items() if (q := reader.labelled(values))}
            if not labelled:
                raise InputError(
                    "no question has an answer. Fill one in, or leave such rows out with `where`."
                )
            document = {"state": state, "questions": labelled}
        else:
            document = {key: value for key, value in values.items() if value is not None}
        record = validated(Record, {"task": self._task, **document, **self._extras(values)})
        self.redactor.apply(record)
        return record

    def reason(self, error: InputError, row: Row) -> str:
        """Fit to store. It is redacted before it is shortened, so that no pattern meets half a value."""
        self._slow_rows += isinstance(error, SlowPatternError)
        if self._slow_rows > MOST_SLOW_ROWS:
            raise InputError(f"On line {row.line}, as on {MOST_SLOW_ROWS} rows before it, {error}")
        reason = self._reasons_redactor.text(str(error).strip()).encode(errors="backslashreplace").decode()
        if len(reason) > 2 * _REASON_ENDS:
            reason = f"{reason[:_REASON_ENDS]} ... {reason[-_REASON_ENDS:]}"
        holds_rows = row.line == 1 and any(isinstance(value, list) for value in row.values.values())
        if isinstance(error, MissingColumnError) and holds_rows:
            reason += " If the rows are in a list under one key, set the source's `rows_at`."
        return reason

    def _extras(self, values: Values) -> dict[str, Any]:
        source, extras = self.source, dict[str, Any]()
        if source.conversation:
            extras["conversation"] = True
        if source.group:
            extras["group"] = text_of(evaluate(values, source.group)) or None
        if source.time and (time := text_of(evaluate(values, source.time))):
            extras["time"] = moment(time, source.time, source.day_first).isoformat()
        if isinstance(source.weight, str):
            extras["weight"] = self._number(cell(values, source.weight), source.weight)
        elif source.weight:
            extras["weight"] = source.weight
        if source.slices:
            extras["slices"] = {column: text_of(cell(values, column)) for column in source.slices}
        return extras
