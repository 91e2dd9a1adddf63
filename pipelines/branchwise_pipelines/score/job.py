"""The scoring job: Ray Data streams chunks of rows to a pool of actors, each with its own engine."""

import logging
from functools import cached_property
from typing import Any

import pyarrow
from tqdm import tqdm

from branchwise.cluster import session
from branchwise.cluster.resources import require_assigned_gpu
from branchwise.cluster.sharing import require_shared
from branchwise.contract.answers import question_warnings
from branchwise.contract.requests import Request
from branchwise.decider import LoadedModel
from branchwise.errors import InputError
from branchwise.formats.dataset import load_record_fields
from branchwise.model.rendering import Rendered
from branchwise.model.spec import EngineSettings
from branchwise_pipelines.cluster.ray_data import Chunk, actor_pool, chunks_in, read_chunks
from branchwise_pipelines.recipe.columns import Values, cell
from branchwise_pipelines.score import ScoreResult
from branchwise_pipelines.score.folder import ScoreFolder
from branchwise_pipelines.score.output import Scored
from branchwise_pipelines.score.plan import ScoringPlan
from branchwise_pipelines.tables.mapping.truncation import Truncator
from branchwise_pipelines.tables.row import Row

logger = logging.getLogger(__name__)


class Scorer:
    """An actor that holds the model, and writes a file of scores for each chunk of rows."""

    def __init__(self, plan: ScoringPlan, folder: ScoreFolder) -> None:
        self._plan = plan
        self._folder = folder

    @cached_property
    def _loaded(self) -> tuple[LoadedModel, Truncator]:
        """The model, loaded at first use: in the constructor, Ray would hide why it cannot be."""
        require_assigned_gpu()
        model = self._plan.model.fetched_here()
        loaded = LoadedModel(model, EngineSettings(precision=self._plan.precision))
        return loaded, Truncator(self._plan.recipe, model.manifest.spec, loaded.engine.renderer.tokenizer)

    def __call__(self, batch: pyarrow.Table) -> dict[str, list[int]]:
        return {"rows": [self._score(chunk) for chunk in chunks_in(batch)]}

    def _score(self, chunk: Chunk) -> int:
        plan = self._plan
        loaded, truncator = self._loaded
        scored: list[Scored] = []
        asked: dict[int, tuple[Request, Rendered]] = {}
        for number, row in enumerate(chunk.rows):
            ids = {name: _id(row, name) for name in plan.sheet.ids}
            blank = Scored(plan.inputs[chunk.input].name, row.line, ids)
            try:
                request = self._request(row)
                rendered, shortened = truncator.fit(request)
                asked[number] = request, rendered
                scored.append(blank._replace(shortened=shortened))
            except InputError as error:
                scored.append(blank._replace(error=plan.mapper.reason(error, row)))
        for number, response in zip(asked, loaded.answer(list(asked.values())), strict=True):
            kinds = [warning.type for warning in response.x_warnings] + question_warnings(response)
            if chunk.rows[number].may_hide_rows:
                kinds.append("quoted_rows")
            warnings = ", ".join(dict.fromkeys(kinds)) or None
            answers = response.model_dump()["answers"]
            scored[number] = scored[number]._replace(answers=answers, warnings=warnings)
        counts = {
            "rows": len(scored),
            "failed": len(scored) - len(asked),
            "shortened": sum(row.shortened for row in scored),
        }
        self._folder.put(chunk.input, chunk.number, plan.sheet.encode(scored), counts)
        return len(scored)

    def _request(self, row: Row) -> Request:
        mapper = self._plan.mapper
        if self._plan.is_dataset:
            values: Values | None = load_record_fields(row.values["record"])
        else:
            values = mapper.values(row, filtered=False)
        if values is None:
            raise InputError("the source's function left the row out.")
        return self._plan.model.questions.spelled_out(mapper.request(values))


def _id(row: Row, name: str) -> Any:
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
