"""The scoring job: Ray Data streams chunks of rows to a pool of actors, each with its own engine."""

import logging
from functools import cached_property
from typing import Any

import pyarrow
from tqdm import tqdm

from branchwise.cluster import session
from branchwise.cluster.resources import require_assigned_gpu
from branchwise.cluster.sharing import require_shared
from branchwise.errors import InputError
from branchwise.loading.loaded import LoadedModel
from branchwise.model.spec import EngineSettings
from branchwise.rows.columns import cell
from branchwise.rows.row import Row
from branchwise.scoring.rows import RowScorer
from branchwise_pipelines.cluster.ray_data import Chunk, actor_pool, parse_chunks, read_chunks
from branchwise_pipelines.score import ScoreResult
from branchwise_pipelines.score.folder import ScoreFolder
from branchwise_pipelines.score.output import encode
from branchwise_pipelines.score.plan import ScoringPlan

logger = logging.getLogger(__name__)


class Scorer:
    """An actor that holds the model, and writes a file of scores for each chunk of rows."""

    def __init__(self, plan: ScoringPlan, folder: ScoreFolder) -> None:
        self._plan = plan
        self._folder = folder
        self._sheet = plan.sheet if folder.has_top_probability else plan.sheet.without_top_probability()

    @cached_property
    def _rows(self) -> RowScorer:
        """The model, loaded at first use: in the constructor, Ray would hide why it cannot be."""
        require_assigned_gpu()
        plan = self._plan
        loaded = LoadedModel(plan.model.fetched_here(), EngineSettings(precision=plan.precision))
        return RowScorer(loaded, plan.recipe, plan.mapper, plan.is_dataset)

    def __call__(self, batch: pyarrow.Table) -> dict[str, list[int]]:
        return {"rows": [self._score(chunk) for chunk in parse_chunks(batch)]}

    def _score(self, chunk: Chunk) -> int:
        rows = chunk.rows
        file = self._plan.inputs[chunk.input].name
        scored = self._rows.score([None] * len(rows), rows.__getitem__)
        scored.quoted = {number for number, row in enumerate(rows) if row.may_hide_rows}
        ids = {name: [_find_id(row, name) for row in rows] for name in self._sheet.ids}
        scored.origins = {"source_file": [file] * len(rows), "source_line": [row.line for row in rows], **ids}
        counts = {"rows": len(rows), "failed": len(scored.errors), "shortened": len(scored.shortened)}
        self._folder.put(chunk.input, chunk.number, encode(self._sheet, scored, file), counts)
        return len(rows)


def _find_id(row: Row, name: str) -> Any:
    try:
        return cell(row.values, name)
    except InputError:
        return None


def score(plan: ScoringPlan, folder: ScoreFolder, actors: int | None = None) -> ScoreResult:
    """Scores the chunks that the folder still lacks. Needs a connection to Ray."""
    pool = actor_pool(actors)
    scored_now = 0
    require_shared(folder.root, "--out")
    # Blocks of a byte: Ray would otherwise gather many chunks into one, and give them all to one actor.
    chunks = read_chunks(plan.inputs, range(len(plan.inputs)), folder.rows_per_file, 1, folder.begin())
    done = chunks.map_batches(
        Scorer, fn_constructor_args=(plan, folder), batch_size=1, batch_format="pyarrow", **pool
    )
    logger.info("Scoring with %s into %s", plan.model.uri, folder.root)
    with tqdm(desc="Scored", unit=" rows", mininterval=session.progress_interval()) as bar:
        for chunk in done.iter_rows():
            scored_now += chunk["rows"]
            bar.update(chunk["rows"])

    return folder.finish(plan, scored_now)
