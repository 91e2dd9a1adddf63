"""The question that a row is asked: the same for all, or with the row's own words and options."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from branchwise.contract.json import as_text
from branchwise.contract.schema import describe
from branchwise.errors import InputError
from branchwise.rows.columns import Values, cell, evaluate, get_text, is_blank, structured
from branchwise.rows.question import QuestionMapping
from branchwise.rows.values import label_key


class RowMenu:
    """A question as it is asked, and the ways to name each of its answers."""

    def __init__(self, mapping: QuestionMapping, names: Sequence[Any] | None = None, **from_row: Any) -> None:
        """`names` are in the order that positions count. A row's own options may repeat among them."""
        try:
            question = mapping.question(**from_row)
        except ValidationError as error:
            raise InputError(describe(error)) from None
        self.asked = question.model_dump()
        self.labels: list[Any]
        if question.type == "noul":
            self.names = ["false", "true"]
            self.labels = [False, True]
        else:
            self.names = [as_text(name) for name in names or question.criteria]
            self.labels = self.names if question.type == "choice" else list(range(len(self.names)))
        self._exact = {name: position for position, name in enumerate(self.names)}
        keys = Counter(map(label_key, self._exact))
        self._folded = {
            label_key(name): position for name, position in self._exact.items() if keys[label_key(name)] == 1
        }

    def find_position(self, name: str) -> int | None:
        return self._exact.get(name, self._folded.get(label_key(name)))


class MenuReader:
    """Reads one of a source's questions from each row."""

    def __init__(self, mapping: QuestionMapping) -> None:
        self._mapping = mapping
        is_fixed = not (mapping.varies_by_row or mapping.takes_options_from_labels)
        self._fixed = RowMenu(mapping) if is_fixed else None

    def asked(self, values: Values) -> dict[str, Any]:
        return (self._fixed or self._own_menu(values)).asked

    def _own_menu(self, values: Values) -> RowMenu:
        mapping = self._mapping
        from_row: dict[str, Any] = {}
        options = None
        if mapping.instructions_from:
            instructions = evaluate(values, mapping.instructions_from)
            if is_blank(instructions):
                raise InputError(f"column {mapping.instructions_from!r} is empty. Fill in the question.")
            is_structured = isinstance(instructions, dict | list)
            from_row["instructions"] = instructions if is_structured else get_text(instructions)
        if isinstance(mapping.criteria_from, str):
            options = structured(cell(values, mapping.criteria_from), mapping.criteria_from)
            if not isinstance(options, list | dict):
                raise InputError(f"column {mapping.criteria_from!r} holds no list or object of options.")
        elif mapping.criteria_from:
            options = [evaluate(values, column) for column in mapping.criteria_from]
            while options and is_blank(options[-1]):
                options.pop()
        if options is None:
            return RowMenu(mapping, **from_row)
        names = [get_text(name) for name in options]
        if not all(names):
            raise InputError(f"option {names.index('') + 1} of {len(names)} is empty. Fill it in.")
        descriptions = options.values() if isinstance(options, dict) else [None] * len(names)
        criteria = dict(zip(names, descriptions, strict=True)) if mapping.type == "choice" else names
        return RowMenu(mapping, names, criteria=criteria, **from_row)
