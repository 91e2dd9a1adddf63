"""The recipe's schema for one source: where its rows are, how they are laid out, and what they mean."""

import codecs
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from branchwise.contract.requests import QuestionId
from branchwise.contract.schema import AnyCase, Chance, Count, OneOrMore, Pattern, Positive, Section
from branchwise.errors import suggest
from branchwise.formats.dataset import SPLITS, Split
from branchwise_pipelines.recipe.columns import columns_in, fold, prefixes
from branchwise_pipelines.recipe.functions import FunctionName
from branchwise_pipelines.recipe.question import QuestionMapping

Format = Literal["csv", "json", "jsonl", "parquet", "arrow", "excel", "fasttext", "rasa"]


class Condition(Section):
    one_of: OneOrMore | None = None
    none_of: OneOrMore | None = None
    at_least: float | None = None
    at_most: float | None = None
    matches: Pattern | None = None

    @classmethod
    def _spelled_out(cls, document: Any) -> Any:
        return {"one_of": document or ""} if isinstance(document, str | list | None) else document


class Turns(Section):
    column: str
    text: str | None = None
    """A field of each turn, or a template over its fields. Without it a turn stays as it is."""
    where: dict[str, Condition] = {}

    @classmethod
    def _spelled_out(cls, document: Any) -> Any:
        return {"column": document} if isinstance(document, str) else document


class Layout(Section):
    """What a file does not say about itself. Each key is needed only where reading it is ambiguous."""

    format: Annotated[Format, AnyCase] | None = None
    encoding: str = "utf-8-sig"
    separator: str | None = None
    quotes: bool | None = None
    header_line: Count | None = None
    columns: OneOrMore | None = None
    sheet: str | None = None
    rows_at: str | dict[Split, OneOrMore] | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None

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
    files: dict[Split, OneOrMore] = {}
    """Under `data_root`. With `dataset`, the names of its splits."""
    dataset: str | None = None
    subset: str | None = None
    task: str | None = None
    share: Positive | None = None
    sample: dict[Split, Chance] = {}
    """By split, the share of its records that is kept."""

    function: FunctionName | None = None
    where: dict[str, Condition] = {}
    state: str | dict[str, str] | None = None
    turns: Turns | None = None
    conversation: bool = False
    questions: dict[QuestionId, QuestionMapping] = {}
    """Without these and a state, the rows are labelled records already."""
    one_row_per_rater: bool = False
    group: str | None = None
    time: str | None = None
    weight: Positive | str | None = Field(default=None, union_mode="left_to_right")
    slices: OneOrMore | None = None

    @property
    def asking_columns(self) -> list[str]:
        """All that a request is made of."""
        state = self.state.values() if isinstance(self.state, dict) else [self.state]
        turns = [self.turns.column] if self.turns else []
        return [*_columns(state), *turns, *(c for q in self.questions.values() for c in q.asking_columns)]

    @property
    def all_columns(self) -> list[str]:
        answers = [column for question in self.questions.values() for column in question.answer_columns]
        extras = _columns([self.group, self.time, self.weight, *(self.slices or ())])
        return list(dict.fromkeys([*self.asking_columns, *answers, *self.where, *extras]))

    @property
    def sparse_columns(self) -> list[str]:
        """Those that a row may lack. The rest are named in its error, with the nearest that it has."""
        needed: list[Any] = [self.state, self.turns and self.turns.column]
        for question in self.questions.values():
            needed += [
                question.criteria_from,
                *(() if question.optional else (question.label, question.votes)),
            ]
        return [column for column in self.all_columns if column not in needed or column in self.where]

    @field_validator("files", mode="before")
    @classmethod
    def _bare_paths_are_train(cls, files: Any) -> Any:
        for split in files if isinstance(files, dict) else ():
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
        if not (self.files or self.dataset):
            raise ValueError("give `files`, or a Hugging Face `dataset`")
        if isinstance(self.rows_at, dict) and set(self.files) != {"train"}:
            raise ValueError("`rows_at` names the splits, so `files` cannot")
        if self.columns and self.header_line:
            raise ValueError("`columns` is for a file with no header, so it cannot have a `header_line`")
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
    return [column for text in expressions if isinstance(text, str) for column in columns_in(text)]
