"""Answering requests in this process, without Ray."""

import gc
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from torch import Tensor

from branchwise.contract.answers import Answer, Response, Usage, answer, top_of
from branchwise.contract.costs import REVIEW
from branchwise.contract.requests import Request
from branchwise.contract.schema import validated
from branchwise.decision import tiers as escalation
from branchwise.errors import BranchwiseError, ChangedFolderError, InputError, error_prefix, first_line
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model import forks
from branchwise.model.engine import vectors_in
from branchwise.model.rendering import Rendered
from branchwise.model.spec import EngineSettings, Precision

if TYPE_CHECKING:
    from pandas import DataFrame

Wire = dict[str, Any]

logger = logging.getLogger(__name__)


def _softmax(logits: Sequence[float], temperature: float) -> list[float]:
    """In plain Python, since for one question torch's calls cost more than their arithmetic."""
    top = max(logits)
    weights = [math.exp((logit - top) / temperature) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def respond(model: ResolvedModel, request: Request, rendered: Rendered, logits: Sequence[Tensor]) -> Response:
    """Turns one request's logits into calibrated answers, with their actions and warnings."""
    answers: dict[str, Answer] = {}
    warnings = model.guard.warnings(request.state, *vectors_in(logits)) if model.guard else []
    for (question_id, question), row in zip(request.questions.items(), logits, strict=True):
        values = row.tolist()
        if not all(map(math.isfinite, values)):
            raise BranchwiseError(
                f"{model.name} gave a non-finite answer to question number {len(answers) + 1}."
            )
        temperature = model.manifest.temperatures.temperature_for(question.type, len(values))
        chances = _softmax(values, temperature)
        typed_answer = answer(question, chances)
        standing = model.questions.standing(question)
        if standing.warnings:
            typed_answer.x_warnings = list(standing.warnings)
        if standing.policy:
            is_doubted = warnings and escalation.doubts(model.manifest, warnings, top_of(typed_answer)[0])
            typed_answer.x_action = (
                REVIEW if is_doubted else standing.policy.cheapest(question.outcomes, chances)
            )
        elif standing.has_lost_its_costs:
            typed_answer.x_action = REVIEW
        if model.manifest.escalation:
            typed_answer.x_model = model.name
        answers[question_id] = typed_answer
    usage = Usage(input_tokens=rendered.usage_tokens)
    return Response(model=model.name, answers=answers, usage=usage, x_warnings=warnings)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A batch makes no cycles, and a large one would set off many collections of the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


Prepared = tuple[Request, Rendered]


class LoadedModel:
    """A model's engine, with that of the larger model that it escalates to."""

    def __init__(self, model: ResolvedModel, settings: EngineSettings) -> None:
        self.model = model
        self.engine = model.engine(settings)
        self._one_at_a_time = forks.new_lock()
        self._larger: LoadedModel | None = None
        self.fault: str | None = None
        """Why the larger model could not be loaded."""
        try:
            if larger := model.larger():
                self._larger = LoadedModel(larger, settings)
        except ChangedFolderError:
            raise
        except BranchwiseError as error:
            self.fault = str(error)
            logger.warning("Warning: what it would escalate gets the action review. %s", error)

    def prepare(self, request: Request) -> Prepared:
        return self.model.prepare(request, self.engine.renderer)

    def answer(self, prepared: Sequence[Prepared]) -> list[Response]:
        with self._one_at_a_time:
            logits = self.engine.logits([rendered for _, rendered in prepared])
            logits = self.engine.with_vectors(logits, [[request.state] for request, _ in prepared])
        with _collector_paused():
            responses = [
                respond(self.model, *pair, rows) for pair, rows in zip(prepared, logits, strict=True)
            ]
        if self.model.manifest.escalation:
            self._escalate([request for request, _ in prepared], responses)
        return responses

    def _escalate(self, requests: Sequence[Request], responses: Sequence[Response]) -> None:
        manifest = self.model.manifest
        waiting = []
        prepared = []
        for request, response in zip(requests, responses, strict=True):
            if not (reasons := escalation.reasons_in(manifest, response)):
                continue
            if not self._larger:
                escalation.fall_back(response, reasons, "It could not be loaded.")
                continue
            try:
                prepared.append(self._larger.prepare(escalation.handed_up(request, reasons)))
                waiting.append((request, response, reasons))
            except InputError as error:
                escalation.fall_back(response, reasons, str(error))
        if self._larger and prepared:
            answered = self._larger._answer_what_it_can(prepared)
            for (request, response, reasons), larger in zip(waiting, answered, strict=True):
                if larger:
                    escalation.join(manifest, self.model.questions, request, response, reasons, larger)
                else:
                    escalation.fall_back(response, reasons, "It failed on this request.")

    def _answer_what_it_can(self, prepared: Sequence[Prepared]) -> Sequence[Response | None]:
        """Gives None for each request that fails. Halving finds those in few passes."""
        try:
            return self.answer(prepared)
        except (BranchwiseError, MemoryError, RuntimeError) as error:
            if len(prepared) == 1:
                logger.warning("Warning: %s failed to answer. %s", self.model.uri, first_line(error))
                return [None]
        middle = len(prepared) // 2
        return [*self._answer_what_it_can(prepared[:middle]), *self._answer_what_it_can(prepared[middle:])]


def _as_frame(given: Any) -> "DataFrame | None":
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    if pandas and isinstance(given, pandas.Series):
        has_requests = any(isinstance(each, Request | dict) for each in given)
        is_texts = not has_requests or any(isinstance(each, str) for each in given)
        return given.to_frame() if is_texts else None
    return given if pandas and isinstance(given, pandas.DataFrame) else None


class Decider:
    """A loaded model. A dict gives a dict, a `Request` a `Response`, and a DataFrame a DataFrame.

    A plain text is a state that is asked all the model's own questions, and gives a dict.
    """

    def __init__(self, model: ResolvedModel, settings: EngineSettings) -> None:
        self._model = model
        self._loaded = LoadedModel(model, settings)
        self._engine = self._loaded.engine

    @classmethod
    def load(
        cls, model: str | Path, *, precision: Precision = "auto", cache_mb: float | None = None
    ) -> "Decider":
        """Loads a folder, models:/NAME@ALIAS, models:/NAME/VERSION, chat:ID, hub:ID or base:ID.

        Unless given, `precision` is the one that `models optimize` chose, or else fp32 on CPU and bf16 on a
        GPU. `cache_mb=0` turns the prefix cache off.
        """
        settings = validated(EngineSettings, {"precision": precision, "cache_mb": cache_mb})
        return cls(fetch_model(model), settings)

    @property
    def questions(self) -> dict[str, Wire]:
        """The model's questions by id, each as a request would give it, with its `costs` if it has any."""
        return self._model.questions.listing()

    @overload
    def decide(self, request: Request) -> Response: ...
    @overload
    def decide(self, request: Wire | str) -> Wire: ...
    def decide(self, request: Request | Wire | str) -> Response | Wire:
        return self._answer([request], [self._prepare(request)])[0]

    @overload
    def decide_many(self, requests: Iterable[Request]) -> list[Response]: ...
    @overload
    def decide_many(self, requests: Iterable[Wire | str]) -> list[Wire]: ...
    @overload
    def decide_many(self, requests: "DataFrame") -> "DataFrame": ...
    def decide_many(self, requests: Any) -> Any:
        """Answers in order, sharing passes. Nothing is computed unless every request is valid.

        A DataFrame, or a Series of texts, is read as `branchwise score` reads a file. So it gives a
        DataFrame, in which a bad row only gets an `error`.
        """
        if isinstance(requests, str | Mapping | Request) or not isinstance(requests, Iterable):
            raise InputError(
                "Give decide_many a list of texts or requests, or a DataFrame. For one, use decide."
            )
        if (frame := _as_frame(requests)) is not None:
            from branchwise_pipelines.score.frame import score_frame

            return score_frame(self._loaded, frame)
        given = list(requests)
        prepared = []
        with _collector_paused():
            for number, request in enumerate(given):
                with error_prefix(f"requests[{number}]"):
                    prepared.append(self._prepare(request))
        return self._answer(given, prepared)

    def _prepare(self, request: Request | Wire | str) -> Prepared:
        if isinstance(request, str):
            if not self._model.questions.by_id:
                raise InputError(
                    "The model has no questions of its own. Give a dict with `state` and `questions`."
                )
            request = {"state": request, "x_ask": "all"}
        if not isinstance(request, Request | dict):
            kind = type(request).__name__
            raise InputError(
                f"must be a text, or a JSON object with a state and questions, and not a {kind}."
            )
        typed = request if isinstance(request, Request) else validated(Request, request)
        return self._model.prepare(self._model.questions.spelled_out(typed), self._engine.renderer)

    def _answer(self, requests: Sequence[Any], prepared: Sequence[Prepared]) -> list[Any]:
        responses = self._loaded.answer(prepared)
        with _collector_paused():
            return [
                response if isinstance(request, Request) else response.model_dump()
                for request, response in zip(requests, responses, strict=True)
            ]
