"""A teacher that is a model, and runs in actors on Ray Data."""

import logging
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from branchwise.artifacts.ref import BaseRef, ChatRef, ImportedRef, VersionRef
from branchwise.cluster.resources import Capacity
from branchwise.cluster.session import Cluster
from branchwise.contract.answers import Response
from branchwise.contract.guesses import HARMLESS_WARNINGS
from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.errors import InputError, error_prefix
from branchwise.loading.large import prepare_large
from branchwise.loading.loaded import LoadedModel
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.spec import EngineSettings
from branchwise.remote.replies import find_failed_escalation
from branchwise_pipelines.cluster.actors import answer_in_actors
from branchwise_pipelines.cluster.ray_data import actor_pool
from branchwise_pipelines.recipe.stored import read_trained_recipe
from branchwise_pipelines.recipe.teaching import GuessWarning, Teacher
from branchwise_pipelines.teacher.answerer import Replies, StoredAnswer

# A block is what an interruption loses. A large job gets larger ones, and so fewer files.
MIN_PER_BLOCK = 16
MAX_PER_BLOCK = 512
BLOCKS = 200

logger = logging.getLogger(__name__)


def _load(model: ResolvedModel, settings: EngineSettings) -> LoadedModel:
    loaded = LoadedModel(model.fetched_here(), settings)
    if loaded.fault:
        raise InputError(loaded.fault)
    return loaded


def _answer(loaded: LoadedModel, requests: list[tuple[int, str]]) -> Replies:
    replies: Replies = {}
    prepared = {}
    for number, text in requests:
        request = Request.model_validate_json(text)
        try:
            prepared[number] = loaded.prepare(request.state, loaded.model.questions.prepare_request(request))
        except InputError as error:
            replies[number] = str(error)
    responses = map(Response.model_validate, loaded.respond(list(prepared.values())))
    for number, response in zip(prepared, responses, strict=True):
        replies[number] = find_failed_escalation(response) or response
    return replies


def _list_expected_warnings(model: ResolvedModel) -> list[GuessWarning]:
    """Returns those that a model for any question gives on any new task, so that they mark no one answer."""
    if isinstance(model.ref, BaseRef):
        return ["untrained_question"]
    recipe = read_trained_recipe(model.checkpoint)
    is_general = recipe and recipe.splits.held_out_tasks
    return ["untrained_question", "untrained_option", "novelty", "off_topic"] if is_general else []


class ModelTeacher:
    """Any MODEL as a teacher. An alias is pinned to the version that holds it now."""

    is_reachable = True

    def __init__(self, settings: Teacher) -> None:
        with error_prefix("teacher"):
            self._model = fetch_model(str(settings.model))
        ignored = sorted({*settings.ignore_warnings, *_list_expected_warnings(self._model)})
        if ignored != sorted(set(settings.ignore_warnings)):
            logger.info(
                "The teacher is meant for any question, so it teaches despite %s.", ", ".join(ignored)
            )
        self.settings = settings.model_copy(update={"ignore_warnings": ignored})
        manifest = self._model.manifest
        self.name = self._model.uri
        self.is_calibrated = bool(manifest.calibration)
        self.may_flag_states = bool(manifest.topics) and "off_topic" not in ignored
        self.out_of_scope: Collection[str] = manifest.topics.out_of_scope if manifest.topics else ()
        # A folder may be calibrated or replaced in place. The others get a new manifest on each machine.
        is_pinned = isinstance(self._model.ref, BaseRef | ImportedRef)
        content = (
            "" if is_pinned else manifest.model_dump_json(include={"created", "calibration", "escalation"})
        )
        self.key = f"{self.name} {manifest.spec.backbone.revision} {settings.precision} {content}"
        if not isinstance(self._model.ref, VersionRef):  # which is refused once its folders change
            self.key += self._model.fingerprint
        if isinstance(self._model.ref, ChatRef):  # the same name has been read in other ways
            self.key += manifest.spec.template.model_dump_json(include={"words"})

    def name_author(self, response: Response) -> str:
        return self.name

    def find_outdated(self, stored: Sequence[StoredAnswer], max_calls: int) -> set[str]:
        """Of the answers that were stored without their warnings, returns those that will have had one."""
        guard = self._model.guard

        def is_suspect(record: Record, name: str) -> bool:
            on_question = self._model.questions.prepare({name: record.questions[name]}).standings[0].warnings
            on_state = guard.check([record.state]).get(0, []) if guard else []
            kinds = {warning.type for warning in on_question} | {warning.type for warning in on_state}
            return bool(kinds - {*HARMLESS_WARNINGS, *self.settings.ignore_warnings})

        unchecked = (answer for answer in stored if answer.answer.warnings is None)
        return {answer.key for record, name, answer in unchecked if is_suspect(record, name)}

    def replies(self, requests: Sequence[Request]) -> Iterator[Replies]:
        if Cluster.current().is_embedded:
            prepare_large(self._model, self.settings.precision)
        has_gpus = Capacity.of_cluster("training").usual("GPU")
        pool = actor_pool(self.settings.actors or (None if has_gpus else 1), "teacher.actors")
        size = min(MAX_PER_BLOCK, max(MIN_PER_BLOCK, len(requests) // BLOCKS))
        texts = list(enumerate(request.model_dump_json() for request in requests))
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        load = partial(_load, self._model, EngineSettings(precision=self.settings.precision))
        yield from answer_in_actors(load, _answer, batches, pool)
