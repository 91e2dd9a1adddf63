"""Scoring chunks of rows into files, in an actor or in the command's own process."""

from functools import cached_property
from typing import Any

import pyarrow

from branchwise.errors import InputError
from branchwise.loading.loaded import LoadedModel
from branchwise.model.spec import EngineSettings
from branchwise.rows.columns import cell
from branchwise.rows.row import Row
from branchwise.scoring.rows import RowScorer
from branchwise_pipelines.cluster.chunks import Chunk, parse_chunks
from branchwise_pipelines.score.folder import ScoreFolder
from branchwise_pipelines.score.output import encode
from branchwise_pipelines.score.plan import ScoringPlan


class Scorer:
    """Holds the model, and writes a file of scores for each chunk of rows."""

    def __init__(self, plan: ScoringPlan, folder: ScoreFolder) -> None:
        self._plan = plan
        self._folder = folder
        self._sheet = plan.sheet if folder.has_top_probability else plan.sheet.without_top_probability()

    @cached_property
    def _rows(self) -> RowScorer:
        """The model, loaded at first use: in the constructor, Ray would hide why it cannot be."""
        plan = self._plan
        return RowScorer(self._load(), plan.recipe, plan.mapper, plan.is_dataset)

    def _load(self) -> LoadedModel:
        return LoadedModel(self._plan.model.fetched_here(), EngineSettings(precision=self._plan.precision))

    def score(self, chunk: Chunk) -> int:
        rows = chunk.rows
        file = self._plan.inputs[chunk.input].name
        text = self._plan.mapper.source.text_column
        scored = self._rows.score(_list_cells(rows, text) if text else [None] * len(rows), rows.__getitem__)
        scored.quoted = {number for number, row in enumerate(rows) if row.may_hide_rows}
        ids = {name: _list_cells(rows, name) for name in self._sheet.ids}
        scored.origins = {"source_file": [file] * len(rows), "source_line": [row.line for row in rows], **ids}
        counts = {"rows": len(rows), "failed": len(scored.errors), "shortened": len(scored.shortened)}
        self._folder.put(chunk.input, chunk.number, encode(self._sheet, scored, file), counts)
        return len(rows)


class ScoringActor(Scorer):
    """A scorer in Ray Data's pool."""

    def _load(self) -> LoadedModel:
        from branchwise.cluster.resources import require_assigned_gpu

        require_assigned_gpu()
        return super()._load()

    def __call__(self, batch: pyarrow.Table) -> dict[str, list[int]]:
        return {"rows": list(map(self.score, parse_chunks(batch)))}


def _list_cells(rows: list[Row], column: str) -> list[Any]:
    """Returns each row's value, or None where it has none."""
    cells = []
    for row in rows:
        try:
            cells.append(cell(row.values, column))
        except InputError:
            cells.append(None)
    return cells
