"""A row's state: one column, a template, an object of several, or a list of turns."""

from typing import Any

from branchwise.errors import InputError, located
from branchwise_pipelines.columns import (
    Values,
    cell,
    columns_in,
    evaluate,
    is_blank,
    missing_from,
    structured,
    text_of,
)
from branchwise_pipelines.mapping.filters import passes
from branchwise_pipelines.mapping.values import ReadNumber
from branchwise_pipelines.source import Source, Turns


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
        return {key: v if isinstance(v, dict | list) else text_of(v) for key, v in fields.items()}
    value = evaluate(values, state)
    if is_blank(value):
        raise InputError(f"column {state!r} is empty. Fill in the state, or remove the row.")
    return value if isinstance(value, str | dict | list) else text_of(value)


def _turns(values: Values, turns: Turns, number: ReadNumber) -> list[Any]:
    listed = structured(cell(values, turns.column), turns.column)
    if not isinstance(listed, list):
        raise InputError(f"column {turns.column!r} holds no list of turns. In a table, write it as JSON.")
    columns = [*turns.where, *(columns_in(turns.text) if turns.text else ())]
    kept, unseen = [], set(columns)
    for position, turn in enumerate(listed, start=1):
        fields = turn if isinstance(turn, dict) else {"text": turn}
        with located(f"turn {position}"):
            missing = missing_from(fields, columns)
            fields, unseen = fields | dict.fromkeys(missing), unseen.intersection(missing)
            if passes(fields, turns.where, number):
                kept.append(evaluate(fields, turns.text) if turns.text else turn)
    if listed and unseen:
        raise InputError(f"no turn in column {turns.column!r} has the field {min(unseen)!r}.")
    if all(map(is_blank, kept)):
        raise InputError(f"column {turns.column!r} has no turns to read. Fill them in, or remove the row.")
    return [turn for turn in kept if not is_blank(turn)]
