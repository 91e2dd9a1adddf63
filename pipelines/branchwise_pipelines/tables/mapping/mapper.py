"""One source's rows as labelled records, or as requests to score."""

from functools import partial
from typing import Any

from branchwise.contract.patterns import SlowPatternError
from branchwise.contract.records import Record
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Request
from branchwise.contract.schema import validated
from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import RECORD_FORMAT
from branchwise_pipelines.recipe.columns import (
    MissingColumnError,
    Values,
    cell,
    columns_in,
    evaluate,
    is_blank,
    missing_from,
    structured,
    text_of,
)
from branchwise_pipelines.recipe.functions import UserFunction
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.source import Source, Turns
from branchwise_pipelines.tables.mapping.observations import Observations
from branchwise_pipelines.tables.mapping.questions import QuestionReader
from branchwise_pipelines.tables.mapping.values import ReadNumber, moment, number, passes
from branchwise_pipelines.tables.row import Row, plain

NOT_YET_ASKED = "(not yet asked)"
_REASON_ENDS = 250
# After so many rows on which a pattern ran out of time, the fault is the pattern's.
MAX_SLOW_ROWS = 3


class Mapper:
    """Turns a source's rows into records or requests, and keeps its observations about them."""

    def __init__(self, recipe: Recipe, source: Source) -> None:
        self.source = source
        self.function = RowFunction.named(source.function) if source.function else None
        self.observations: Observations = set()
        self._number = partial(number, decimal=source.decimal, observations=self.observations)
        self._sparse_columns = source.sparse_columns
        self.questions = {
            name: QuestionReader(mapping, self._number, self.observations, recipe.has_unanswered_rows)
            for name, mapping in source.questions.items()
        }
        self.redactor = Redactor(recipe.redact)
        self._reasons_redactor = Redactor(recipe.redact, never_fails=True)
        self._slow_rows = 0
        self._keeps_unanswered = recipe.has_unanswered_rows
        self._task = recipe.task_of(source)

    def values(self, row: Row, filtered: bool = True) -> Values | None:
        """Returns a row's values after the source's function, or None if that or `where` drops it."""
        if row.fault:
            raise InputError(row.fault)
        if row.may_hide_rows:
            self.observations.add(("quoted rows", str(row.line)))
        values = self.function(row.values) if self.function else row.values
        if values is None or (self.source.decisions and not values.get("questions")):
            return None
        missing = missing_from(values, self._sparse_columns)
        self.observations.update(
            ("column", column) for column in self._sparse_columns if column not in missing
        )
        values = values | dict.fromkeys(missing)
        if filtered and not passes(values, self.source.where, self._number):
            return None
        return values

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
            labelled = {}
            for name, reader in self.questions.items():
                if question := reader.labelled(values):
                    labelled[name] = question
                elif self._keeps_unanswered:
                    labelled[name] = reader.asked(values)
            if not labelled:
                raise InputError(
                    "no question has an answer. Fill one in, or leave such rows out with `where`."
                )
            document = {"state": state, "questions": labelled}
        else:
            document = {key: value for key, value in values.items() if value is not None}
        if self._keeps_unanswered and isinstance(document.get("questions"), dict):
            document["questions"] = {name: _awaiting(each) for name, each in document["questions"].items()}
        record = RECORD_FORMAT.parse(Record, {"task": self._task, **document, **self._extras(values)})
        for name, checked in record.questions.items():
            if checked.is_unanswered and not self._keeps_unanswered:
                raise InputError(f"questions.{name}: needs a label or a target, or else feedback")
        self.redactor.apply(record)
        return record

    def reason(self, error: InputError, row: Row) -> str:
        """Returns why a row is bad, fit to store: redacted, then cut, so no pattern meets half a value."""
        if isinstance(error, SlowPatternError):
            self._slow_rows += 1
        if self._slow_rows > MAX_SLOW_ROWS:
            raise InputError(f"On line {row.line}, as on {MAX_SLOW_ROWS} rows before it, {error}")
        reason = self._reasons_redactor.text(str(error).strip()).encode(errors="backslashreplace").decode()
        if len(reason) > 2 * _REASON_ENDS:
            reason = f"{reason[:_REASON_ENDS]} ... {reason[-_REASON_ENDS:]}"
        holds_rows = row.line == 1 and any(isinstance(value, list) for value in row.values.values())
        if isinstance(error, MissingColumnError) and holds_rows:
            reason += " If the rows are in a list under one key, set the source's `rows_at`."
        return reason

    def _extras(self, values: Values) -> dict[str, Any]:
        source = self.source
        extras: dict[str, Any] = {}
        if source.conversation:
            extras["conversation"] = True
        if source.group:
            extras["group"] = text_of(evaluate(values, source.group)) or None
        if source.time:
            time = text_of(evaluate(values, source.time))
            if time:
                extras["time"] = moment(time, source.time, source.day_first).isoformat()
        if isinstance(source.weight, str):
            extras["weight"] = self._number(cell(values, source.weight), source.weight)
        elif source.weight:
            extras["weight"] = source.weight
        if source.slices:
            extras["slices"] = {column: text_of(cell(values, column)) for column in source.slices}
        return extras


def _awaiting(question: Any) -> Any:
    """Marks a question with no answer as one that is still to be asked, which makes it valid."""
    if isinstance(question, dict) and all(
        question.get(key) is None for key in ("label", "target", "feedback")
    ):
        return question | {"taught_by": NOT_YET_ASKED}
    return question


class RowFunction(UserFunction):
    """A source's `function`, which turns a row's values into others or leaves the row out."""

    def __call__(self, values: dict[str, Any]) -> dict[str, Any] | None:
        result = self.call(values)
        if not isinstance(result, dict | None):
            raise InputError(f"{self.name}() returned a {type(result).__name__}. Return a dict, or None.")
        try:
            return plain(result)
        except InputError as error:
            raise InputError(f"{self.name}() returned {error}.") from None


def state_of(values: Values, source: Source, number: ReadNumber) -> Any:
    opening = _opening(values, source.state) if source.state else None
    if source.turns is None:
        return opening
    turns = _turns(values, source.turns, number)
    return turns if opening is None else [opening, *turns]


def _opening(values: Values, state: str | dict[str, str]) -> Any:
    if isinstance(state, dict):
        fields = {key: evaluate(values, expression) for key, expression in state.items()}
        if all(map(is_blank, fields.values())):
            raise InputError("every column of the state is empty. Fill one in, or remove the row.")
        # As text, so that a table and its JSON or Parquet copy give the same state.
        return {
            key: field if isinstance(field, dict | list) else text_of(field) for key, field in fields.items()
        }
    value = evaluate(values, state)
    if is_blank(value):
        raise InputError(f"column {state!r} is empty. Fill in the state, or remove the row.")
    return value if isinstance(value, str | dict | list) else text_of(value)


def _turns(values: Values, turns: Turns, number: ReadNumber) -> list[Any]:
    listed = structured(cell(values, turns.column), turns.column)
    if not isinstance(listed, list):
        raise InputError(f"column {turns.column!r} holds no list of turns. In a table, write it as JSON.")
    columns = [*turns.where, *(columns_in(turns.text) if turns.text else ())]
    kept = []
    unseen = set(columns)
    for position, turn in enumerate(listed, start=1):
        fields = turn if isinstance(turn, dict) else {"text": turn}
        with error_prefix(f"turn {position}"):
            missing = missing_from(fields, columns)
            fields = fields | dict.fromkeys(missing)
            unseen = unseen.intersection(missing)
            if passes(fields, turns.where, number):
                kept.append(evaluate(fields, turns.text) if turns.text else turn)
    if listed and unseen:
        raise InputError(f"no turn in column {turns.column!r} has the field {min(unseen)!r}.")
    if all(map(is_blank, kept)):
        raise InputError(f"column {turns.column!r} has no turns to read. Fill them in, or remove the row.")
    return [turn for turn in kept if not is_blank(turn)]
