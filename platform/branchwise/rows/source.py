"""The recipe's schema for one source: where its rows are, how they are laid out, and what they mean."""

import codecs
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from branchwise.contract.requests import QuestionId
from branchwise.contract.schema import AnyCase, Chance, Count, OneOrMore, Pattern, Positive, Section
from branchwise.errors import suggest
from branchwise.formats.dataset import SPLITS, Split
from branchwise.rows.columns import fold, is_template, list_columns, prefixes
from branchwise.rows.question import QuestionMapping

Format = Literal["csv", "json", "jsonl", "parquet", "arrow", "excel", "fasttext", "rasa", "text"]


def _check_function(function: str) -> str:
    if not re.fullmatch(r"(.+\.py|\w[\w.]*):\w+", function):
        raise ValueError("write FILE.py:NAME or MODULE:NAME")
    return function


FunctionName = Annotated[str, AfterValidator(_check_function)]


class Condition(Section):
    """What one column of a row, or one field of a turn, must hold for it to be kept."""

    one_of: OneOrMore | None = None
    """The cell must be one of these values, where `""` is an empty cell. A bare value or list, as in
    `language: en`, is short for this key."""
    none_of: OneOrMore | None = None
    """The cell must be none of these values, where `""` is an empty cell."""
    at_least: float | None = None
    """The cell must be a number no lower than this. An empty cell does not pass."""
    at_most: float | None = None
    """The cell must be a number no higher than this. An empty cell does not pass."""
    matches: Pattern | None = None
    """A regular expression that must match somewhere in the cell, as in `(?i)invoice`. The syntax is that of
    Python's `regex` package."""

    @classmethod
    def expand(cls, document: Any) -> Any:
        if document is None or isinstance(document, str | list):
            return {"one_of": document or ""}
        return document


class Turns(Section):
    """A column that holds a conversation, and how its turns are read."""

    column: str
    """The column that holds the list of turns, which a table writes as JSON. `turns: messages` is short for
    `turns: {column: messages}`."""
    text: str | None = None
    """A field of each turn, or a template over its fields, as in `"{role}: {content}"`. Without it a turn
    stays as it is. A turn that is plain text has one field, `text`."""
    where: dict[str, Condition] = {}
    """Keeps the turns whose fields meet every condition, as in `{role: {none_of: grader}}`."""

    short_for = "column"


class Layout(Section):
    """What a file does not say about itself. Each key is needed only where reading it is ambiguous."""

    format: Annotated[Format, AnyCase] | None = None
    """The files' format, where their names do not say. `tsv`, `ndjson` and `xlsx` are other names for `csv`,
    `jsonl` and `excel`. `fasttext` and `rasa` must always be named here. `text` makes each file one row, with
    the columns `text`, `label` (its folder) and `subfolder`; a folder of text files is read so by default."""
    encoding: str = "utf-8-sig"
    """The encoding of text that is not UTF-8, such as `cp1252`. A byte-order mark in the file overrules
    it."""
    separator: str | None = None
    """The character between a table's fields, or `tab`. It cannot be a double quote or a space. Left out, it
    is detected among comma, semicolon, tab and the vertical bar."""
    quotes: bool | None = None
    """`false` where a double quote is plain text, and `true` where a quoted field may look like several
    rows."""
    header_line: Count | None = None
    """The line or row of the header, counted from 1. Left out, the header is looked for in the first 50
    lines."""
    header_rows: Count | None = Field(default=None, exclude_if=lambda rows: rows is None)
    """The number of rows in the header, of which the first names the columns. Left out, up to three further
    rows count as header if they are unlike the data, as a survey's wordings or a row of units are."""
    columns: OneOrMore | None = None
    """The columns' names, for a table with no header or for JSON rows that are arrays. It cannot go with
    `header_line`."""
    sheet: str | None = None
    """The sheet of a workbook to read, where several have the recipe's columns."""
    rows_at: str | dict[Split, OneOrMore] | None = None
    """The key, or dotted path, of the array of rows inside a JSON object. It may name several by split, as in
    `{train: [train, extra], test: test}`, and then `files` names no splits."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, `","` or `"."`, for a number such as `1,234`. By default a point is the decimal
    mark. A number such as `1.234` beside decimal commas is then an error."""
    day_first: bool | None = None
    """Whether the day comes before the month in a date such as `03/04/2025`."""

    @property
    def row_keys(self) -> list[str]:
        if isinstance(self.rows_at, dict):
            return [key for keys in self.rows_at.values() for key in keys]
        return [self.rows_at] if self.rows_at else []

    @field_validator("format", mode="before")
    @classmethod
    def _by_any_of_its_names(cls, name: Any) -> Any:
        return {"tsv": "csv", "ndjson": "jsonl", "xlsx": "excel"}.get(str(name).lower(), name)

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError(f"{encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16") from None
        return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding

    @field_validator("separator")
    @classmethod
    def _is_one_character(cls, separator: str | None) -> str | None:
        separator = "\t" if separator in ("tab", "\\t") else separator
        if separator is not None and (len(separator) != 1 or separator in '"\r\n '):
            raise ValueError("give one character other than a quote or a space, or `tab`")
        return separator


class Source(Layout):
    """One set of files, with the columns that make its states, questions and answers."""

    files: dict[Split, OneOrMore] = {}
    """A file, a folder, a glob such as `logs/**/*.jsonl.gz`, a URI, or a list of those; a path is relative to
    `data_root`. They are `train` rows unless given by split, as in
    `{train: [2023.csv, 2024.csv], test: 2025.csv}`. With `dataset`, they name its splits, as in
    `{test: dev}`."""
    dataset: str | None = None
    """A Hugging Face data set, or a folder that holds one. Its splits `train`, `validation` and `test` are
    read, unless `files` picks others. Class labels arrive as their names."""
    subset: str | None = None
    """The configuration of `dataset` to read."""
    decisions: str | None = Field(default=None, exclude_if=lambda folder: folder is None)
    """In place of `files`, the folder of an endpoint's decision log. Outcomes count as real labels, and the
    logged answers as a teacher's, except those that were warned of as guesses. Of a version that escalates,
    only the larger model's answers are taken."""
    task: str | None = None
    """The name under which metrics report this source. Left out, it is the recipe's `name`."""
    anchor: bool = Field(default=False, exclude_if=lambda is_anchor: not is_anchor)
    """Whether training holds the model near `start_from` on this source, so that it keeps its skill at other
    questions. Its rows aim at the model's own answers from before the stage. Their labels serve only to
    validate and calibrate, and for the gate to compare the two."""
    share: Positive | None = None
    """The source's part in a mixture; give it for every source or for none. With shares of 1 and 3, a quarter
    of each batch is from the first source, whatever their sizes. Without shares, each record counts once an
    epoch."""
    sample: dict[Split, Chance] = {}
    """The share of the source's records to keep, as `0.1` for every split, or by split, as `{train: 0.25}`. A
    hash of the group or state picks them, and the rest count as filtered."""

    function: FunctionName | None = None
    """Your own Python, as `FILE.py:NAME` or `MODULE:NAME`, which is run on each row first. It takes the row
    as a dict and returns a dict, or `None` to leave the row out, and an exception makes a bad row. It may run
    more than once on a row, so it must always give the same result."""
    where: dict[str, Condition] = {}
    """Keeps the rows that meet every condition, by column, as in `{language: en, minutes: {at_least: 1}}`."""
    state: str | dict[str, str] | None = None
    """What the model reads: a column, or a quoted template such as `"{subject} {body}"`. A list of columns
    makes an object of them, and a mapping such as `{premise: sentence1}` makes an object with keys of your
    own. A column that holds an answer is refused."""
    turns: Turns | None = None
    """A column with a list of turns, which the model reads as the state. A `state` beside it goes first."""
    conversation: bool = False
    """`true` also asks the questions after each turn, in training, calibration and evaluation."""
    questions: dict[QuestionId, QuestionMapping] = {}
    """The questions, by id. Give both these and a `state` or `turns`, or neither if the rows are labelled
    records already."""
    one_row_per_rater: bool = False
    """`true` where a row holds one rater's answers. Rows with the same state, group and questions become one
    record with a soft target, in which each row has one vote; its other fields are the first row's. It cannot
    go with `feedback`."""
    group: str | None = None
    """A column or template, such as the customer, whose rows stay in one split. Groups are compared across
    sources, so where two sources' ids are unrelated, write `"shop {id}"`."""
    time: str | None = None
    """A column or template with the row's time, for `splits.from_time`. A time with no offset is UTC, and a
    bare number counts seconds or milliseconds since 1970."""
    weight: Positive | str | None = Field(default=None, union_mode="left_to_right")
    """A column, or a number above 0 for the whole source, that multiplies a record's loss."""
    slices: OneOrMore | None = None
    """Columns to store with each record, so that an evaluation can report on each of their values."""

    @property
    def asking_columns(self) -> list[str]:
        """The columns that a request is made of."""
        state = self.state.values() if isinstance(self.state, dict) else [self.state]
        turns = [self.turns.column] if self.turns else []
        asked = [column for question in self.questions.values() for column in question.asking_columns]
        return [*_columns(state), *turns, *asked]

    @property
    def text_column(self) -> str | None:
        """The column whose text is the whole state, if there is one."""
        is_a_column = isinstance(self.state, str) and not is_template(self.state)
        return str(self.state) if is_a_column and not (self.turns or self.function) else None

    @property
    def all_columns(self) -> list[str]:
        answers = [column for question in self.questions.values() for column in question.answer_columns]
        extras = _columns([self.group, self.time, self.weight, *(self.slices or ())])
        return list(dict.fromkeys([*self.asking_columns, *answers, *self.where, *extras]))

    @property
    def sparse_columns(self) -> list[str]:
        """The columns that a row may lack. Any other that it lacks is an error, which suggests a name."""
        needed: list[Any] = [self.state, self.turns.column if self.turns else None]
        for question in self.questions.values():
            needed.append(question.criteria_from)
            if not question.optional:
                needed += [question.label, question.votes]
        return [column for column in self.all_columns if column not in needed or column in self.where]

    @field_validator("files", mode="before")
    @classmethod
    def _bare_paths_are_train(cls, files: Any) -> Any:
        if isinstance(files, dict):
            for split in files:
                if split not in SPLITS:
                    raise ValueError(f"unknown split {split!r}. {suggest(str(split), SPLITS)}")
        return {"train": files} if isinstance(files, str | list) else files

    @field_validator("sample", mode="before")
    @classmethod
    def _a_bare_share_is_for_every_split(cls, sample: Any) -> Any:
        return sample if isinstance(sample, dict) else dict.fromkeys(SPLITS, sample)

    @field_validator("state", mode="before")
    @classmethod
    def _columns_are_an_object(cls, state: Any) -> Any:
        if isinstance(state, dict) and None in state.values():
            raise ValueError('put a template in quotes, as in "{title} {body}"')
        return {str(column): column for column in state} if isinstance(state, list) else state

    @field_validator("questions")
    @classmethod
    def _a_noul_for_each_tag(cls, given: dict[str, QuestionMapping]) -> dict[str, QuestionMapping]:
        questions: dict[str, QuestionMapping] = {}
        for question_id, question in given.items():
            for name, expanded in question.for_each_tag(question_id).items():
                if name in questions:
                    raise ValueError(f"two questions would have the id {name!r}. Rename one")
                questions[name] = expanded
        return questions

    @field_validator("weight")
    @classmethod
    def _is_not_a_bad_number(cls, weight: float | str | None) -> float | str | None:
        if isinstance(weight, str) and re.fullmatch(r"-?[\d.]+", weight):
            raise ValueError("give a number above 0, or a column")
        return weight

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.decisions and (self.files or self.dataset or self.questions):
            raise ValueError("a decision log has its own states and questions, so give `decisions` alone")
        if not (self.files or self.dataset or self.decisions):
            raise ValueError("give `files`, or a Hugging Face `dataset`")
        if isinstance(self.rows_at, dict) and set(self.files) != {"train"}:
            raise ValueError("`rows_at` names the splits, so `files` cannot")
        if self.columns and (self.header_line or self.header_rows):
            key = "a `header_line`" if self.header_line else "`header_rows`"
            raise ValueError(f"`columns` is for a file with no header, so it cannot have {key}")
        if bool(self.state or self.turns) != bool(self.questions):
            raise ValueError("give both `state` and `questions`, or neither for files of labelled records")
        if self.one_row_per_rater and any(question.feedback for question in self.questions.values()):
            raise ValueError("raters give labels, so `one_row_per_rater` cannot take `feedback`")
        shown = {fold(column) for column in self.asking_columns}
        for question_id, question in self.questions.items():
            for column in question.answer_columns:
                if shown.intersection(map(fold, prefixes(column))):
                    raise ValueError(
                        f"the answer to {question_id!r} is in {column!r}, which the model also reads, and "
                        "that gives it away"
                    )
        return self


def _columns(expressions: Iterable[Any]) -> list[str]:
    return [column for text in expressions if isinstance(text, str) for column in list_columns(text)]
