"""The scoring job: Ray Data streams chunks of rows to a pool of actors, each with its own engine."""

import json
import logging
from functools import cached_property
from typing import Any

import pyarrow
import ray
from tqdm import tqdm

from branchwise import runtime
from branchwise.capacity import Capacity, require_assigned_gpu
from branchwise.contract.answers import question_warnings
from branchwise.contract.requests import Request
from branchwise.decider import respond
from branchwise.errors import InputError
from branchwise.model.engine import Engine
from branchwise.model.render import Rendered
from branchwise.model.spec import EngineSettings
from branchwise_pipelines.columns import cell
from branchwise_pipelines.mapping.fitting import Fitter
from branchwise_pipelines.reading.chunks import Chunk, chunks_in, read_chunks
from branchwise_pipelines.reading.row import Row
from branchwise_pipelines.score.folder import ScoreFolder
from branchwise_pipelines.score.output import Scored
from branchwise_pipelines.score.plan import Plan
from branchwise_pipelines.sharing import require_shared

CORES_AN_ACTOR = 4

logger = logging.getLogger(__name__)


class Scorer:
    def __init__(self, plan: Plan, folder: ScoreFolder) -> None:
        self._plan, self._folder = plan, folder

    @cached_property
    def _loaded(self) -> tuple[Engine, Fitter]:
        """Not in the constructor, where Ray would hide why a model cannot be loaded."""
        require_assigned_gpu()
        model = self._plan.model.load(self._plan.precision)
        fitter = Fitter(self._plan.recipe, model.spec, model.encoder)
        return Engine(model, EngineSettings(precision=self._plan.precision)), fitter

    def __call__(self, batch: pyarrow.Table) -> dict[str, list[int]]:
        return {"rows": [self._score(chunk) for chunk in chunks_in(batch)]}

    def _score(self, chunk: Chunk) -> int:
        plan, (engine, fitter) = self._plan, self._loaded
        scored: list[Scored] = []
        asked: dict[int, tuple[Request, Rendered]] = {}
        for number, row in enumerate(chunk.rows):
            blank = Scored(
                plan.inputs[chunk.input].name, row.line, {name: _id(row, name) for name in plan.sheet.ids}
            )
            try:
                request = self._request(row)
                rendered, shortened = fitter.fit(request)
                asked[number] = request, rendered
                scored.append(blank._replace(shortened=shortened))
            except InputError as error:
                scored.append(blank._replace(error=plan.mapper.reason(error, row)))
        logits = engine.logits([rendered for _, rendered in asked.values()])
        for (number, pair), rows in zip(asked.items(), logits, strict=True):
            response = respond(plan.model, *pair, rows)
            kinds = [warning.type for warning in response.x_warnings] + question_warnings(response)
            kinds += ["quoted_rows"] if chunk.rows[number].may_hide_rows else []
            warnings = ", ".join(dict.fromkeys(kinds)) or None
            scored[number] = scored[number]._replace(
                answers=response.model_dump()["answers"], warnings=warnings
            )
        counts = {
            "rows": len(scored),
            "failed": len(scored) - len(asked),
            "shortened": sum(row.shortened for row in scored),
        }
        self._folder.put(chunk.input, chunk.number, plan.sheet.encode(scored), counts)
        return len(scored)

    def _request(self, row: Row) -> Request:
        mapper = self._plan.mapper
        values = (
            json.loads(row.values["record"]) if self._plan.is_dataset else mapper.values(row, filtered=False)
        )
        if values is None:
            raise InputError("the source's function left the row out.")
        return self._plan.model.questions.spelled_out(mapper.request(values))


def _id(row: Row, name: str) -> Any:
    try:
        return cell(row.values, name)
    except InputError:
        return None


def actor_pool(actors: int | None) -> dict[str, Any]:
    """One actor a GPU. On CPU the actors divide the cores, and two outrun one with twice the threads."""
    capacity = Capacity.of_cluster("training")
    gpus, cores = (
        capacity.usual("GPU"),
        runtime.num_cores() if runtime.is_embedded() else capacity.usual("CPU"),
    )
    # By default a cluster's pool takes what it can get, since other work may hold some of the nodes.
    is_elastic = not (actors or runtime.is_embedded())
    actors = actors or gpus or max(1, min(2, cores), cores // CORES_AN_ACTOR)
    if runtime.is_embedded() and actors > (gpus or cores):
        raise InputError(f"--actors is {actors}, and this machine has room for {gpus or cores}. Lower it.")
    # A cluster has no spare logical CPUs, so one is left to the readers.
    share = cores // actors if runtime.is_embedded() else min(CORES_AN_ACTOR, max(0, cores - 1) // actors)
    each = {"CPU": 1 if gpus else share or 0.5, "GPU": min(1, gpus)}
    capacity.wait_for_room(fewest := 1 if is_elastic else actors, each, "--actors")
    return {
        "compute": ray.data.ActorPoolStrategy(min_size=fewest, max_size=actors),
        "num_cpus": each["CPU"],
        "num_gpus": each["GPU"],
        "resources": capacity.placement,
    }


def score(plan: Plan, folder: ScoreFolder, actors: int | None = None) -> dict[str, Any]:
    """Needs a connection to Ray."""
    pool, scored_now = actor_pool(actors), 0
    require_shared(folder.place, "--out")
    # Blocks of a byte: Ray would otherwise gather many chunks into one, and give them all to one actor.
    chunks = read_chunks(plan.inputs, range(len(plan.inputs)), folder.rows_per_file, 1, folder.begin())
    done = chunks.map_batches(
        Scorer, fn_constructor_args=(plan, folder), batch_size=1, batch_format="pyarrow", **pool
    )
    logger.info("Scoring with %s into %s", plan.model.uri, folder.place)
    with tqdm(desc="Scored", unit=" rows", mininterval=runtime.progress_interval()) as bar:
        for chunk in done.iter_rows():
            scored_now += chunk["rows"]
            bar.update(chunk["rows"])

    return folder.finish(plan, scored_now)
