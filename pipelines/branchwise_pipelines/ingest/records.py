"""The work of one ingest task: a file's rows become validated records, each in its split."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from branchwise.contract.content import validated
from branchwise.contract.records import Record
from branchwise.contract.requests import MAX_OPTIONS, Question
from branchwise.datasets import SPLITS, Split, json_lines, located
from branchwise.errors import InputError
from branchwise_pipelines.ingest.mapping import label_text, options_from_labels, to_record
from branchwise_pipelines.ingest.readers import TABLE_SUFFIXES, read_rows
from branchwise_pipelines.recipe import Recipe, Source, Splits


@dataclass(frozen=True)
class SourceFile:
    source: Source
    name: str
    path: Path
    split: Split
    task: str
    questions: Mapping[str, Question]


def source_questions(source: Source, data_root: Path) -> dict[str, Question]:
    """Options that come from labels are gathered over all the source's files, so each split has one menu."""
    open_columns = {q.label for q in source.questions.values() if q.takes_options_from_labels}
    counts: dict[str, Counter[str]] = {column: Counter() for column in open_columns}
    for name in source.files.values() if open_columns else ():
        for line, row in read_rows(data_root / name, source, _columns(source)):
            with located(f"{data_root / name}, line {line}"):
                for column, labels in counts.items():
                    labels[label_text(row[column], column)] += 1
                    if len(labels) % (MAX_OPTIONS + 1) == 0:
                        options_from_labels(labels, column)  # stops early on a column of free text
    questions = {}
    for question_id, mapping in source.questions.items():
        if mapping.takes_options_from_labels:
            if not counts[mapping.label]:
                raise InputError(f"There are no rows in {', '.join(source.files.values())}.")
            options = options_from_labels(counts[mapping.label], mapping.label)
            if len(options) == 1:
                raise InputError(
                    f"Column {mapping.label!r} holds only {options[0]!r}. Add rows with the other labels, "
                    "or list the options in `criteria`."
                )
            mapping = mapping.model_copy(update={"criteria": dict.fromkeys(options)})
        questions[question_id] = mapping.question()
    return questions


def source_files(recipe: Recipe, source: Source) -> list[SourceFile]:
    questions, task = source_questions(source, recipe.data_root), source.task or recipe.name
    return [
        SourceFile(source, name, recipe.data_root / name, split, task, questions)
        for split, name in source.files.items()
    ]


def _columns(source: Source) -> list[str]:
    return list(dict.fromkeys([str(source.state), *(q.label for q in source.questions.values())]))


def file_records(file: SourceFile) -> Iterator[tuple[int, Record]]:
    source = file.source
    rows: Iterator[tuple[int, Any]]
    if source.questions:
        rows = read_rows(file.path, source, _columns(source))
    elif file.path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(f"{file.path} is a table. Give its source a `state` column and `questions`.")
    else:
        rows = json_lines(file.path, source.encoding)
    for line, row in rows:
        with located(f"{file.path}, line {line}"):
            record = validated(Record, to_record(row, source, file.questions) if source.questions else row)
        if "task" not in record.model_fields_set:
            record.task = file.task
        yield line, record


def assign_split(record: Record, file: SourceFile, shares: Splits) -> Split:
    """By a hash of the group or state, so repeats stay together and adding rows moves none."""
    if file.split != "train":
        return file.split
    point = record.split_hash() % 2**32 / 2**32
    for split in reversed(SPLITS[1:]):
        if split not in file.source.files:
            point -= getattr(shares, split)
            if point < 0:
                return split
    return "train"
