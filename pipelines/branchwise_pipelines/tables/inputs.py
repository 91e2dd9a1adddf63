"""A recipe's inputs, and the rows of any one of them."""

from collections import ChainMap
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from branchwise.contract.json import MAX_DEPTH
from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import Split
from branchwise_pipelines.recipe.columns import fold
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.source import Format, Layout
from branchwise_pipelines.tables.csv import delimited_rows
from branchwise_pipelines.tables.decision_log import LoggedDecisions
from branchwise_pipelines.tables.excel import excel_rows
from branchwise_pipelines.tables.files import ARFF_ADVICE, FORMATS, DataFile, list_files, warn_once
from branchwise_pipelines.tables.hub import HubSplit, hub_splits
from branchwise_pipelines.tables.json import json_lines_rows, json_rows
from branchwise_pipelines.tables.parquet import columnar_rows
from branchwise_pipelines.tables.row import Row, Wanted
from branchwise_pipelines.tables.tool_formats import fasttext_rows, rasa_rows, text_rows

Origin = DataFile | HubSplit | LoggedDecisions

_PEEKED_ROWS = 100
_READERS = {
    "csv": delimited_rows,
    "excel": excel_rows,
    "json": json_rows,
    "jsonl": json_lines_rows,
    "parquet": columnar_rows,
    "arrow": columnar_rows,
    "fasttext": fasttext_rows,
    "rasa": rasa_rows,
    "text": text_rows,
}


@dataclass(frozen=True)
class Input:
    """A file, a hub's split or a log, with how to read it and the source and split that it belongs to."""

    origin: Origin
    layout: Layout
    wanted: Wanted
    source: int = 0
    split: Split = "train"

    @property
    def name(self) -> str:
        return self.origin.name

    def first_values(self) -> dict[str, Any]:
        """Returns each column's first value."""
        with closing(self.rows()) as rows:
            return dict(ChainMap(*(row.values for row in islice(rows, _PEEKED_ROWS))))

    def rows(self) -> Generator[Row, None, None]:
        if isinstance(self.origin, HubSplit | LoggedDecisions):
            yield from self.origin.rows(self.wanted)
            return
        kind = format_of(self.origin, self.layout)
        partitions = self.origin.partitions
        if ".arff" in PurePosixPath(self.name.lower()).suffixes and not self.origin.format:
            raise InputError(f"{self.name} {ARFF_ADVICE}")
        if not kind:
            raise InputError(
                f"Cannot tell the format of {self.name}. End its name in one of {', '.join(FORMATS)}, or set "
                "the source's `format`."
            )
        in_file = [column for column in self.wanted.columns if fold(column) not in map(fold, partitions)]
        # A column that a folder's name gives may be in the file too, and then the file's counts.
        others = self.wanted.others or len(in_file) < len(self.wanted.columns)
        wanted = replace(self.wanted, columns=in_file, others=others)
        try:
            for row in _READERS[kind](self.origin, self.layout, wanted):
                if partitions:
                    row = row._replace(values=_with(partitions, row.values))
                yield row
        except RecursionError:
            raise InputError(f"{self.name}: JSON is nested more than {MAX_DEPTH} levels deep.") from None


def format_of(file: DataFile, layout: Layout) -> Format | None:
    describes_a_table = layout.columns or layout.separator or layout.header_line or layout.header_rows
    return layout.format or ("csv" if file.is_document and describes_a_table else file.format)


def in_classes(files: list[DataFile]) -> list[DataFile]:
    """Returns the text files that a folder labels. Others lie beside those folders, as notes do."""
    labelled = [file for file in files if file.classes] or files
    if strays := [file.name for file in files if not file.classes and len(labelled) < len(files)]:
        warn_once(f"Left out, since no folder labels them: {', '.join(strays[:3])} ({len(strays):,} in all).")
    return labelled


def _with(partitions: dict[str, str | None], values: dict[str, Any]) -> dict[str, Any]:
    in_file = set(map(fold, values))
    return {name: value for name, value in partitions.items() if fold(name) not in in_file} | values


def recipe_inputs(recipe: Recipe) -> list[Input]:
    inputs: list[Input] = []
    for number, source in enumerate(recipe.sources):
        origins: dict[tuple[Split, str], Origin] = {}
        with error_prefix(f"sources.{number}"):
            for question_id, question in source.questions.items():
                if not (question.answer_columns or recipe.has_unanswered_rows):
                    raise InputError(
                        f"say what answers {question_id!r}: `label`, `votes` or `raters`. Or give the recipe "
                        "a `teacher`."
                    )
                if question.takes_options_from_labels and not question.answer_columns:
                    raise InputError(f"{question_id!r} has no labels, so list its options in `criteria`.")
            if source.decisions:
                # It reads the other inputs only later, when the list is complete.
                origins["train", source.decisions] = LoggedDecisions.at(
                    recipe.data_root, source.decisions, inputs, recipe.start_from
                )
            elif source.dataset:
                origins = {(split, part.name): part for split, part in hub_splits(source, recipe.data_root)}
            else:
                for split, locations in source.files.items():
                    for location in locations:
                        try:
                            files = list_files(recipe.data_root, location, any_suffix=bool(source.format))
                        except InputError as error:
                            raise InputError(f"{error} Check `files`, or set data_root=FOLDER.") from None
                        if format_of(files[0], source) == "text" and not recipe.has_unanswered_rows:
                            files = in_classes(files)
                        origins |= {(split, file.path): file for file in files}
        for (split, _), origin in origins.items():
            is_table = isinstance(origin, DataFile) and format_of(origin, source) in ("csv", "excel")
            if is_table and not (source.questions or source.function):
                raise InputError(
                    f"{origin.name} is a table. Give its source a `state` and `questions`. If it is a "
                    "review sheet, list it under the recipe's `reviewed`."
                )
            if source.questions and not source.function:
                wanted = Wanted(source.all_columns)
            else:  # a function may read any column, and may make those that the recipe names
                wanted = Wanted(others=True)
            if isinstance(source.rows_at, dict):
                for keys_split, keys in source.rows_at.items():
                    layouts = (source.model_copy(update={"rows_at": key}) for key in keys)
                    inputs += [Input(origin, layout, wanted, number, keys_split) for layout in layouts]
            else:
                inputs.append(Input(origin, source, wanted, number, split))
    return inputs
