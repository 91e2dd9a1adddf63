"""Scoring a DataFrame in this process, into the columns that `score` writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas
import pyarrow

from branchwise.artifacts.checkpoint import RECIPE
from branchwise.contract.schema import validated
from branchwise.errors import InputError
from branchwise.loading.loaded import LoadedModel
from branchwise.loading.resolve import ResolvedModel
from branchwise.rows.columns import find
from branchwise.rows.reader import RowReader
from branchwise.rows.recipe import ASKING_KEYS, RECIPE_FORMAT, KeptRecipe, choose_source
from branchwise.rows.row import Row, Wanted, typed_row
from branchwise.rows.source import Source
from branchwise.scoring.rows import RowScorer
from branchwise.scoring.sheet import Sheet

_ROWS_AT_A_TIME = 4096


def _list_cells(column: pandas.Series) -> list[Any]:
    return list(column.astype(object).where(column.notna(), None).tolist())


def _unwrapped(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _find_lacking(frame: pandas.DataFrame, columns: Sequence[str]) -> list[str]:
    lacking = []
    for column in columns:
        try:
            find(column, tuple(frame.columns))
        except InputError:
            lacking.append(column)
    return lacking


def _as_asked(model: ResolvedModel, frame: pandas.DataFrame) -> tuple[KeptRecipe, pandas.DataFrame]:
    """Returns the recipe that reads the frame, and the frame with the columns that this one needs."""
    file = model.checkpoint.folder / RECIPE if model.checkpoint else None
    recipe = RECIPE_FORMAT.read(KeptRecipe, file) if file and file.is_file() else KeptRecipe()
    sources = recipe.sources if recipe.reads_one_table else []
    recipe.sources = KeptRecipe().sources
    columns = list(frame.columns)
    if "state" in columns and ("questions" in columns or "x_ask" in columns):
        return recipe, frame
    is_one_text = len(columns) == 1 and not pandas.api.types.is_numeric_dtype(frame.dtypes.iloc[0])
    text = columns[0] if is_one_text else None
    if sources:
        source = validated(Source, choose_source(sources).model_dump(include=ASKING_KEYS - {"function"}))
        recipe.sources = [source]
        lacking = _find_lacking(frame, source.asking_columns)
        if text is not None and lacking == [source.state]:
            return recipe, frame.rename(columns={text: source.state})
        if lacking:
            raise InputError(
                f"The DataFrame has no column {lacking[0]!r}, which the model reads. Rename that column."
            )
        return recipe, frame
    if not model.questions.by_id:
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
    if "x_explain" in frame.columns:
        raise InputError(
            "A DataFrame of answers holds no explanations. For `x_explain`, give a list of requests."
        )
    recipe, frame = _as_asked(loaded.model, frame)
    manifest = loaded.model.manifest
    has_actions, escalates = bool(manifest.policies), bool(manifest.escalation)
    sheet = Sheet("parquet", (), (), recipe, has_actions, escalates, has_words=bool(manifest.words))
    source = recipe.sources[0]
    scorer = RowScorer(loaded, recipe, RowReader(recipe, source))
    names = Wanted(source.asking_columns, others=not source.questions).select(list(frame.columns))
    text = None  # the column that is the whole state
    if source.text_column:
        name, path = find(source.text_column, tuple(frame.columns))
        text = None if path else name

    def score(start: int) -> pyarrow.Table:
        part = frame.iloc[start : start + _ROWS_AT_A_TIME]
        cells = {name: _list_cells(part[name]) for name in names}

        def get_row(row: int) -> Row:
            values = {name: _unwrapped(column[row]) for name, column in cells.items()}
            return typed_row(start + row + 1, values, Wanted(others=True))

        return sheet.table(scorer.score([None] * len(part) if text is None else cells[text], get_row))

    table = pyarrow.concat_tables(map(score, range(0, max(1, len(frame)), _ROWS_AT_A_TIME)))
    return table.to_pandas().set_axis(frame.index)
