"""One source's rows as requests."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from branchwise.contract.patterns import SlowPatternError
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Question, Request, StateDocument
from branchwise.contract.schema import validated
from branchwise.errors import InputError, error_prefix
from branchwise.rows.columns import (
    MissingColumnError,
    Values,
    cell,
    evaluate,
    find_missing,
    get_text,
    is_blank,
    list_columns,
    structured,
)
from branchwise.rows.menus import MenuReader
from branchwise.rows.recipe import RowRules
from branchwise.rows.row import Row
from branchwise.rows.source import Source, Turns
from branchwise.rows.values import Observations, ReadNumber, number, passes

_REASON_ENDS = 250
# After so many rows on which a pattern ran out of time, the fault is the pattern's.
MAX_SLOW_ROWS = 3


class RowReader:
    """Turns a source's rows into requests, and keeps its observations about them."""

    function: Callable[[dict[str, Any]], dict[str, Any] | None] | None = None

    def __init__(self, recipe: RowRules, source: Source) -> None:
        self.source = source
        self.observations: Observations = set()
        self._number = partial(number, decimal=source.decimal, observations=self.observations)
        self._sparse_columns = source.sparse_columns
        self.questions: Mapping[str, MenuReader] = {
            name: MenuReader(mapping) for name, mapping in source.questions.items()
        }
        varies = any(mapping.varies_by_row for mapping in source.questions.values())
        self.has_fixed_questions = bool(source.questions) and not varies
        self.redactor = Redactor(recipe.redact)
        self._reasons_redactor = Redactor(recipe.redact, never_fails=True)
        self._slow_rows = 0

    def values(self, row: Row, filtered: bool = True) -> Values | None:
        """Returns a row's values after the source's function, or None if that or `where` drops it."""
        if row.fault:
            raise InputError(row.fault)
        if row.may_hide_rows:
            self.observations.add(("quoted rows", str(row.line)))
        values = self.function(row.values) if self.function else row.values
        if values is None or (self.source.decisions and not values.get("questions")):
            return None
        if columns := self._sparse_columns:
            missing = find_missing(values, columns)
            self.observations.update(("column", column) for column in columns if column not in missing)
            values = values | dict.fromkeys(missing)
        if filtered and self.source.where and not passes(values, self.source.where, self._number):
            return None
        return values

    def state(self, values: Values) -> Any:
        source = self.source
        opening = _opening(values, source.state) if source.state else None
        if source.turns is None:
            return opening
        turns = _turns(values, source.turns, self._number)
        return turns if opening is None else [opening, *turns]

    def read_valid_state(self, values: Values) -> Any:
        return self.redactor.content(validated(StateDocument, {"state": self.state(values)}).state)

    def find_fixed_questions(self) -> dict[str, Question] | None:
        """Returns the questions, redacted, if every row is asked the same."""
        if not self.has_fixed_questions:
            return None
        return self._redact({"state": "", "questions": self._ask({})}).questions

    def request(self, values: Values) -> Request:
        if self.questions:
            values = {"questions": self._ask(values), "state": self.state(values)}
        return self._redact(values)

    def _ask(self, values: Values) -> dict[str, Any]:
        return {name: question.asked(values) for name, question in self.questions.items()}

    def _redact(self, document: Values) -> Request:
        request = validated(Request, document)
        self.redactor.apply(request)
        return request

    def reason(self, error: InputError, row: Row) -> str:
        """Returns why a row is bad, fit to store: redacted before truncation, so no pattern misses."""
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


def _opening(values: Values, state: str | dict[str, str]) -> Any:
    if isinstance(state, dict):
        fields = {key: evaluate(values, expression) for key, expression in state.items()}
        if all(map(is_blank, fields.values())):
            raise InputError("every column of the state is empty. Fill one in, or remove the row.")
        # As text, so that a table and its JSON or Parquet copy give the same state.
        return {
            key: field if isinstance(field, dict | list) else get_text(field) for key, field in fields.items()
        }
    value = evaluate(values, state)
    if is_blank(value):
        raise InputError(f"column {state!r} is empty. Fill in the state, or remove the row.")
    return value if isinstance(value, str | dict | list) else get_text(value)


def _turns(values: Values, turns: Turns, number: ReadNumber) -> list[Any]:
    listed = structured(cell(values, turns.column), turns.column)
    if not isinstance(listed, list):
        raise InputError(f"column {turns.column!r} holds no list of turns. In a table, write it as JSON.")
    columns = [*turns.where, *(list_columns(turns.text) if turns.text else ())]
    kept = []
    unseen = set(columns)
    for position, turn in enumerate(listed, start=1):
        fields = turn if isinstance(turn, dict) else {"text": turn}
        with error_prefix(f"turn {position}"):
            missing = find_missing(fields, columns)
            fields = fields | dict.fromkeys(missing)
            unseen = unseen.intersection(missing)
            if passes(fields, turns.where, number):
                kept.append(evaluate(fields, turns.text) if turns.text else turn)
    if listed and unseen:
        raise InputError(f"no turn in column {turns.column!r} has the field {min(unseen)!r}.")
    if all(map(is_blank, kept)):
        raise InputError(f"column {turns.column!r} has no turns to read. Fill them in, or remove the row.")
    return [turn for turn in kept if not is_blank(turn)]
