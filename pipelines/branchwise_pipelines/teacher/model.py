"""A teacher that is a model, and runs in actors on Ray Data."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow
import ray

from branchwise.artifacts.ref import BaseRef, ForeignRef
from branchwise.cluster.resources import Capacity, require_assigned_gpu
from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise.decider import LoadedModel
from branchwise.errors import InputError, error_prefix
from branchwise.lifecycle.resolve import ResolvedModel, fetch_model
from branchwise.model.spec import EngineSettings
from branchwise_pipelines.cluster.ray_data import actor_pool, as_result, quieten_ray_data, results_of
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.teacher.answerer import Replies

# A block is what an interruption loses. A large job gets larger ones, and so fewer files.
FEWEST_A_BLOCK = 16
MOST_A_BLOCK = 512
BLOCKS = 200


class _TeacherActor:
    def __init__(self, model: ResolvedModel, settings: EngineSettings) -> None:
        self._model = model
        self._settings = settings

    @cached_property
    def _loaded(self) -> LoadedModel:
        """The model, loaded at first use: in the constructor, Ray would hide why it cannot be."""
        require_assigned_gpu()
        loaded = LoadedModel(self._model.fetched_here(), self._settings)
        if loaded.fault:
            raise InputError(loaded.fault)
        return loaded

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        loaded = self._loaded
        replies: Replies = {}
        prepared = {}
        for row in block.to_pylist():
            request = Request.model_validate_json(row["request"])
            try:
                prepared[row["number"]] = request, loaded.engine.renderer.render(request)
            except InputError as error:
                replies[row["number"]] = str(error)
        replies.update(zip(prepared, loaded.answer(list(prepared.values())), strict=True))
        return as_result(replies)


class ModelTeacher:
    """Any MODEL as a teacher. An alias is pinned to the version that holds it now."""

    def __init__(self, settings: Teacher) -> None:
        self.settings = settings
        with error_prefix("teacher"):
            self._model = fetch_model(str(settings.model))
        manifest = self._model.manifest
        self.name = self._model.uri
        self.is_calibrated = bool(manifest.calibration)
        # A folder may be calibrated or replaced in place. The others get a new manifest on each machine.
        is_pinned = isinstance(self._model.ref, BaseRef | ForeignRef)
        content = (
            "" if is_pinned else manifest.model_dump_json(include={"created", "calibration", "escalation"})
        )
        self.key = f"{self.name} {manifest.spec.backbone.revision} {settings.precision} {content}"

    def author_of(self, response: Response) -> str:
        return self.name

    def replies(self, requests: Sequence[Request]) -> Iterator[Replies]:
        quieten_ray_data()
        has_gpus = Capacity.of_cluster("training").usual("GPU")
        pool = actor_pool(self.settings.actors or (None if has_gpus else 1), "teacher.actors")
        size = min(MOST_A_BLOCK, max(FEWEST_A_BLOCK, len(requests) // BLOCKS))
        texts = pyarrow.array((request.model_dump_json() for request in requests), pyarrow.large_string())
        table = pyarrow.table({"number": range(len(requests)), "request": texts})
        # `take` copies. A slice would carry the whole table into each block.
        starts = range(0, len(requests), size)
        blocks = ray.data.from_arrow([table.take(table["number"][start : start + size]) for start in starts])
        answered = blocks.map_batches(
            _TeacherActor,
            fn_constructor_args=(self._model, EngineSettings(precision=self.settings.precision)),
            batch_size=None,
            batch_format="pyarrow",
            **pool,
        )
        yield from results_of(answered)
