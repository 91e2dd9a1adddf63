"""Scored rows as Parquet, CSV or JSON Lines. Every file of a job has the same columns."""

import copy
import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

import pyarrow
import pyarrow.parquet

from branchwise.contract.json import as_text
from branchwise.contract.redaction import Redactor
from branchwise.errors import InputError
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.formulas import inert_csv

OutputFormat = Literal["parquet", "jsonl", "csv"]

TOP_PROBABILITY = "top_probability"
_TEXT = pyarrow.string()
_NUMBER = pyarrow.float64()


class Scored(NamedTuple):
    """One row of the output: where it came from, and its answers or the reason that it has none."""

    file: str
    line: int
    ids: dict[str, Any]
    answers: dict[str, Any] | None = None
    """The answers by question id, as in a response."""
    shortened: bool = False
    error: str | None = None
    warnings: str | None = None
    state: Any = None


class OutputColumn(NamedTuple):
    """A column of the output, and where its value is found."""

    name: str
    type: Any
    path: tuple[str, ...]
    """The keys that lead to its value in a row's JSON form."""


class Sheet:
    """The output's format and columns, which turn scored rows into a file's bytes."""

    def __init__(
        self,
        format: OutputFormat,
        ids: Sequence[str],
        integer_ids: Sequence[str],
        recipe: Recipe,
        has_actions: bool,
        escalates: bool = False,
        keeps_text: bool = False,
    ) -> None:
        self.format = format
        self.ids = ids
        self.keeps_text = keeps_text
        self.has_top_probability = True
        self._shortens = recipe.too_long != "reject"
        self._columns = [
            OutputColumn("source_file", _TEXT, ("source_file",)),
            OutputColumn("source_line", pyarrow.int64(), ("source_line",)),
            *(OutputColumn(name, pyarrow.int64() if name in integer_ids else _TEXT, (name,)) for name in ids),
        ]
        if keeps_text:
            self._columns.append(OutputColumn("state", _TEXT, ("state",)))
        if format == "jsonl":
            self._columns.append(OutputColumn("answers", _TEXT, ("answers",)))
        else:
            self._columns.extend(_answer_columns(recipe, has_actions, escalates))
        if self._shortens:
            self._columns.append(OutputColumn("shortened", pyarrow.bool_(), ("shortened",)))
        self._columns.append(OutputColumn("warnings", _TEXT, ("warnings",)))
        self._columns.append(OutputColumn("error", _TEXT, ("error",)))
        name, count = Counter(column.name for column in self._columns).most_common(1)[0]
        if count > 1 or "answers" in ids:
            name = name if count > 1 else "answers"
            raise InputError(
                f"Two columns of the output would be named {name!r}. Rename the id or the question."
            )

    def without_top_probability(self) -> Self:
        sheet = copy.copy(self)
        sheet.has_top_probability = False
        sheet._columns = [column for column in self._columns if column.path[2:] != (TOP_PROBABILITY,)]
        return sheet

    def _values(self, rows: Sequence[Scored]) -> dict[str, list[Any]]:
        documents = [self._document(row) for row in rows]
        return {column.name: [_value(document, column) for document in documents] for column in self._columns}

    def table(self, rows: Sequence[Scored]) -> pyarrow.Table:
        schema = pyarrow.schema((column.name, column.type) for column in self._columns)
        return pyarrow.table(self._values(rows), schema)

    def encode(self, rows: Sequence[Scored]) -> bytes:
        if self.format == "jsonl":
            lines = "".join(json.dumps(self._document(row), ensure_ascii=False) + "\n" for row in rows)
            return lines.encode(errors="backslashreplace")
        if self.format == "csv":
            return inert_csv(self._values(rows))
        buffer = io.BytesIO()
        try:
            pyarrow.parquet.write_table(self.table(rows), buffer)
        except (pyarrow.ArrowException, OverflowError):
            raise InputError(
                f"{rows[0].file}: an id is not a 64-bit integer, as the first was. Use --format jsonl."
            ) from None
        return buffer.getvalue()

    def _document(self, row: Scored) -> dict[str, Any]:
        flags = {"shortened": row.shortened} if self._shortens else {}
        return {
            "source_file": row.file,
            "source_line": row.line,
            **row.ids,
            **({"state": row.state} if self.keeps_text else {}),
            "answers": row.answers,
            **flags,
            "warnings": row.warnings,
            "error": row.error,
        }


def _answer_columns(recipe: Recipe, has_actions: bool, escalates: bool) -> Iterator[OutputColumn]:
    questions = recipe.sources[0].questions
    redactor = Redactor(recipe.redact)
    if not questions:
        yield OutputColumn("answers", _TEXT, ("answers",))
    for name, question in questions.items():
        answer = ("answers", name)
        yield OutputColumn(name, _TEXT if question.type == "choice" else _NUMBER, (*answer, question.type))
        yield OutputColumn(f"{name}.{TOP_PROBABILITY}", _NUMBER, (*answer, TOP_PROBABILITY))
        if escalates:
            yield OutputColumn(f"{name}.model", _TEXT, (*answer, "x_model"))
        if has_actions or escalates:
            yield OutputColumn(f"{name}.action", _TEXT, (*answer, "x_action"))
        if question.type == "noul":
            continue
        yield OutputColumn(f"{name}.confidence", _NUMBER, (*answer, "confidence"))
        if question.criteria is None:
            yield OutputColumn(f"{name}.probabilities", _TEXT, (*answer, "probabilities"))
            continue
        for position, label in enumerate(map(as_text, redactor.content(question.criteria))):
            outcome = label if question.type == "choice" else str(position)
            yield OutputColumn(f"{name}.p.{label}", _NUMBER, (*answer, "probabilities", outcome))


def _value(document: Any, column: OutputColumn) -> Any:
    for key in column.path:
        document = document.get(key)
        if document is None:
            return None
    return as_text(document).encode(errors="backslashreplace").decode() if column.type == _TEXT else document
