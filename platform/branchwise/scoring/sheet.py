"""The columns of scored rows, which are filled from arrays. Every file of a job has the same ones."""

import copy
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow

from branchwise.contract.answers import Wire, find_top
from branchwise.contract.json import as_text
from branchwise.contract.redaction import Redactor
from branchwise.decision.batch import measure_answers, restore_names, write_answers
from branchwise.errors import InputError
from branchwise.loading.loaded import Group
from branchwise.rows.recipe import RowRules

OutputFormat = Literal["parquet", "jsonl", "csv"]

TOP_PROBABILITY = "top_probability"
_TEXT = pyarrow.string()
_NUMBER = pyarrow.float64()


@dataclass
class Scored:
    """Some rows, each with its answers or the reason that it has none."""

    states: list[Any]
    groups: list[Group] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    shortened: set[int] = field(default_factory=set)
    quoted: Collection[int] = ()
    """The rows that may hide others in a quoted field."""
    origins: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """By column: each row's file, line and ids."""


class OutputColumn(NamedTuple):
    name: str
    type: Any
    question: int | None = None
    """The index of the question that it is about."""
    part: str = ""
    """Which part of the answer it holds: a key of the answer, or `p` for one outcome's probability."""
    outcome: int = 0


class Sheet:
    """The output's format and columns."""

    def __init__(
        self,
        format: OutputFormat,
        ids: Sequence[str],
        integer_ids: Sequence[str],
        recipe: RowRules,
        has_actions: bool,
        escalates: bool = False,
        keeps_text: bool = False,
        has_words: bool = False,
    ) -> None:
        self.format = format
        self.ids = ids
        self.keeps_text = keeps_text
        self._has_top_probability = True
        self._columns = [
            OutputColumn("source_file", _TEXT),
            OutputColumn("source_line", pyarrow.int64()),
            *(OutputColumn(name, pyarrow.int64() if name in integer_ids else _TEXT) for name in ids),
        ]
        if keeps_text:
            self._columns.append(OutputColumn("state", _TEXT, part="state"))
        if format == "jsonl" or not recipe.sources[0].questions:
            self._columns.append(OutputColumn("answers", _TEXT, part="answers"))
        else:
            self._columns.extend(_answer_columns(recipe, has_actions or escalates, escalates or has_words))
        if recipe.too_long != "reject":
            self._columns.append(OutputColumn("shortened", pyarrow.bool_(), part="shortened"))
        self._columns += [OutputColumn(name, _TEXT, part=name) for name in ("warnings", "error")]
        name, count = Counter(column.name for column in self._columns).most_common(1)[0]
        if count > 1 or "answers" in ids:
            name = name if count > 1 else "answers"
            raise InputError(
                f"Two columns of the output would be named {name!r}. Rename the id or the question."
            )

    def without_top_probability(self) -> Self:
        sheet = copy.copy(self)
        sheet._has_top_probability = False
        sheet._columns = [column for column in self._columns if column.part != TOP_PROBABILITY]
        return sheet

    def fill(self, scored: Scored) -> dict[str, Any]:
        """Returns each column's values: a list, or for a part of an answer an Arrow array."""
        count = len(scored.states)
        about_answers = [column for column in self._columns if column.question is not None]
        cells = {
            column.name: np.full(count, np.nan) if column.type == _NUMBER else np.empty(count, object)
            for column in about_answers
        }
        for group in scored.groups if cells else ():
            rows = slice(None) if len(group.rows) == count else np.array(group.rows)
            for column, values in zip(about_answers, _read_parts(group, about_answers), strict=True):
                cells[column.name][rows] = values
        filled: dict[str, Any] = {}
        for column in self._columns:
            if column.name in cells:
                filled[column.name] = pyarrow.array(cells[column.name], column.type, from_pandas=True)
            elif column.part or scored.origins:
                values = self._list_part(scored, column.part) if column.part else scored.origins[column.name]
                is_text = column.type == _TEXT and self.format != "jsonl"
                filled[column.name] = [v if v is None else _as_cell(v) for v in values] if is_text else values
        return filled

    def table(self, scored: Scored) -> pyarrow.Table:
        filled = self.fill(scored)
        return pyarrow.table(filled, pyarrow.schema(c[:2] for c in self._columns if c.name in filled))

    def _list_part(self, scored: Scored, part: str) -> Sequence[Any]:
        rows = range(len(scored.states))
        if part == "state":
            return scored.states
        if part == "shortened":
            return [row in scored.shortened for row in rows]
        by_row: dict[int, Any] = scored.errors if part == "error" else {}
        for group in () if part == "error" else scored.groups:
            values = self._write_answers(group) if part == "answers" else _list_warnings(group, scored.quoted)
            by_row.update(zip(group.rows, values, strict=True))
        return list(map(by_row.get, rows))

    def _write_answers(self, group: Group) -> list[dict[str, Wire]]:
        written = write_answers(group.questions, group.decisions)
        for answers in written if self._has_top_probability else ():
            for answer in answers.values():
                answer[TOP_PROBABILITY] = find_top(answer)[1]
        return written


def _as_cell(value: Any) -> str:
    return as_text(value).encode(errors="backslashreplace").decode()


def _list_warnings(group: Group, quoted: Collection[int]) -> list[str | None]:
    """Returns the kinds of warning on each row and its answers."""
    decisions = group.decisions
    kinds = [[warning.type for warning in note.warnings] for note in decisions.notes]
    num_questions = len(group.questions.by_id)

    def describe(
        notes: Sequence[int], on_state: Sequence[str] = (), on_row: Sequence[str] = ()
    ) -> str | None:
        on_answers = (kind for note in notes for kind in kinds[note])
        return ", ".join(dict.fromkeys([*on_state, *on_answers, *on_row])) or None

    listed = [describe(range(num_questions))] * len(group.rows)
    numbers: dict[tuple[str, ...], int] = {}
    sorts = np.array([numbers.setdefault(tuple(own), len(numbers)) for own in kinds])
    unusual = np.flatnonzero((sorts[decisions.note_indices_NQ] != sorts[:num_questions]).any(1)).tolist()
    hiding = [number for number, row in enumerate(group.rows) if row in quoted] if quoted else []
    for number in {*decisions.state_warnings, *unusual, *hiding}:
        on_state = [warning.type for warning in decisions.state_warnings.get(number, ())]
        on_row = ["quoted_rows"] if group.rows[number] in quoted else []
        listed[number] = describe(decisions.note_indices_NQ[number].tolist(), on_state, on_row)
    return listed


def _answer_columns(recipe: RowRules, has_actions: bool, has_tiers: bool) -> Iterator[OutputColumn]:
    redactor = Redactor(recipe.redact)
    for index, (name, question) in enumerate(recipe.sources[0].questions.items()):
        yield OutputColumn(name, _TEXT if question.type == "choice" else _NUMBER, index, question.type)
        yield OutputColumn(f"{name}.{TOP_PROBABILITY}", _NUMBER, index, TOP_PROBABILITY)
        if has_tiers:
            yield OutputColumn(f"{name}.model", _TEXT, index, "x_model")
        if has_actions:
            yield OutputColumn(f"{name}.action", _TEXT, index, "x_action")
        if question.type == "noul":
            continue
        yield OutputColumn(f"{name}.confidence", _NUMBER, index, "confidence")
        if question.criteria is None:
            yield OutputColumn(f"{name}.probabilities", _TEXT, index, "probabilities")
            continue
        for position, label in enumerate(map(as_text, redactor.content(question.criteria))):
            yield OutputColumn(f"{name}.p.{label}", _NUMBER, index, "p", position)


def _read_parts(group: Group, columns: Sequence[OutputColumn]) -> Iterator[Any]:
    """Yields each column's values for the group's rows."""
    questions, decisions = restore_names(group.questions, group.decisions)
    confidences, means = measure_answers(questions, decisions)
    whole = {"score": means, "confidence": confidences, TOP_PROBABILITY: decisions.tops_NQ}
    whole["x_action"] = decisions.actions_NQ
    models = np.array([note.model for note in decisions.notes], object)
    for _, _, index, part, outcome in columns:
        assert index is not None
        outcomes = questions.standings[index].outcomes
        chances = decisions.probabilities_NP[:, questions.layout.spans[index]]
        if part in whole:
            yield whole[part][:, index]
        elif part in ("p", "noul"):
            yield chances[:, outcome if part == "p" else 1]
        elif part == "choice":
            yield np.array(outcomes, object)[decisions.winners_NQ[:, index]]
        elif part == "x_model":
            yield models[decisions.note_indices_NQ[:, index]]
        else:
            yield [as_text(dict(zip(outcomes, row, strict=True))) for row in chances.tolist()]
