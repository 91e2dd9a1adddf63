"""A row's state: one column, a template, an object of several, or a list of turns."""

from typing import Any

from branchwise.datasets import located
from branchwise.errors import InputError
from branchwise_pipelines.columns import Values, cell, evaluate, is_blank, structured, text_of
from branchwise_pipelines.mapping.filters import passes
from branchwise_pipelines.source import Source, Turns


def state_of(values: Values, source: Source) -> Any:
    opening = _opening(values, source.state) if source.state else None
    if source.turns is None:
        return opening
    turns = _turns(values, source.turns, source.decimal)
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


def _turns(values: Values, turns: Turns, decimal: str | None) -> list[Any]:
    listed = structured(cell(values, turns.column), turns.column)
    if not isinstance(listed, list):
        raise InputError(f"column {turns.column!r} holds no list of turns. In a table, write it as JSON.")
    kept = []
    for number, turn in enumerate(listed, start=1):
        fields = turn if isinstance(turn, dict) else {"text": turn}
        with located(f"turn {number}"):
            if passes(fields, turns.where, decimal):
                kept.append(evaluate(fields, turns.text) if turns.text else turn)
    if all(map(is_blank, kept)):
        raise InputError(f"column {turns.column!r} has no turns to read. Fill them in, or remove the row.")
    return [turn for turn in kept if not is_blank(turn)]
