"""Scoring a DataFrame in this process, into the columns that `score` writes."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas

from branchwise.decider import LoadedModel
from branchwise.errors import InputError
from branchwise_pipelines.ingest.questions import choose_questions, keeping
from branchwise_pipelines.recipe.columns import find
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.stored import ASKING_KEYS, read_trained_recipe
from branchwise_pipelines.score.output import Scored, Sheet
from branchwise_pipelines.score.rows import RowScorer
from branchwise_pipelines.tables.mapping.mapper import Mapper
from branchwise_pipelines.tables.row import Row, Wanted, typed_row

_ROWS_AT_A_TIME = 1024


def _rows(frame: pandas.DataFrame) -> Iterator[Row]:
    with_nones = frame.astype(object).where(frame.notna(), None)
    for number, values in enumerate(with_nones.to_dict("records"), start=1):
        yield typed_row(
            number, {name: _unwrapped(value) for name, value in values.items()}, Wanted(others=True)
        )


def _unwrapped(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _lacks(frame: pandas.DataFrame, columns: Sequence[str]) -> list[str]:
    lacking = []
    for column in columns:
        try:
            find(column, tuple(frame.columns))
        except InputError:
            lacking.append(column)
    return lacking


def _as_asked(loaded: LoadedModel, frame: pandas.DataFrame) -> tuple[Recipe, pandas.DataFrame]:
    """Returns the recipe that reads the frame, and the frame with the columns that this one needs."""
    trained = read_trained_recipe(loaded.model.checkpoint)
    columns = list(frame.columns)
    if "state" in columns and ("questions" in columns or "x_ask" in columns):
        return choose_questions(None, trained, None, (), are_requests=True), frame
    is_one_text = len(columns) == 1 and not pandas.api.types.is_numeric_dtype(frame[columns[0]].dropna())
    text = columns[0] if is_one_text else None
    recipe = choose_questions(None, trained, None, (), are_requests=True)
    sources = trained.sources if trained else []
    if trained and len({trained.task_of(source) for source in sources}) == 1 and sources[0].questions:
        recipe = choose_questions(None, keeping(trained, ASKING_KEYS - {"function"}), None, (), False)
        source = recipe.sources[0]
        lacking = _lacks(frame, source.asking_columns)
        if text is not None and lacking == [source.state]:
            return recipe, frame.rename(columns={text: source.state})
        if lacking:
            raise InputError(
                f"The DataFrame has no column {lacking[0]!r}, which the model reads. Rename that column."
            )
        return recipe, frame
    if not loaded.model.questions.by_id:
        raise InputError("The model has no questions of its own. Give the columns `state` and `questions`.")
    text = "state" if "state" in columns else text
    if text is None:
        raise InputError("Say which column holds the text: name it `state`, or give that column alone.")
    return recipe, pandas.DataFrame({"state": frame[text], "x_ask": "all"})


def score_frame(loaded: LoadedModel, frame: pandas.DataFrame) -> pandas.DataFrame:
    """Returns a row of answers for each row, under the same index."""
    frame = frame.rename(columns=str)
    if frame.columns.has_duplicates:
        raise InputError(
            f"Two columns are named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one."
        )
    recipe, frame = _as_asked(loaded, frame)
    manifest = loaded.model.manifest
    sheet = Sheet("parquet", (), (), recipe, bool(manifest.policies), bool(manifest.escalation))
    scorer = RowScorer(loaded, recipe, Mapper(recipe, recipe.sources[0]), sheet)
    rows = _rows(frame)
    scored: list[Scored] = []
    while chunk := list(islice(rows, _ROWS_AT_A_TIME)):
        scored += scorer.score("the DataFrame", chunk)
    table = sheet.table(scored).drop_columns(["source_file", "source_line"])
    return table.to_pandas().set_axis(frame.index)
