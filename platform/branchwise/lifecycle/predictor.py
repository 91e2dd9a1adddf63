"""Running a model over labelled records."""

import gc
import logging
import sys
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress

import numpy as np
import torch
from tqdm import tqdm

from branchwise.artifacts.ref import BaseRef
from branchwise.contract.answers import Response, Wire, get_probabilities
from branchwise.contract.records import Record, SourcedRecords
from branchwise.contract.redaction import Redactor
from branchwise.contract.remembering import recall_question
from branchwise.contract.requests import Question, Request, content_json
from branchwise.errors import BranchwiseError, InputError, error_prefix
from branchwise.formats.manifest import UNCALIBRATED
from branchwise.lifecycle.encoded import KnownVectors, reuse_vectors
from branchwise.lifecycle.records import read_out_of_fold
from branchwise.lifecycle.results.evaluation import Speed
from branchwise.lifecycle.words import let_words_answer
from branchwise.loading.loaded import LoadedModel
from branchwise.loading.resolve import ResolvedModel, fetch_model, read_state
from branchwise.loading.topics import state_encoder
from branchwise.model.engine import EncodeStates, Engine
from branchwise.model.family import get_traits
from branchwise.model.rendering import Binding, Rendered, Renderer
from branchwise.model.scores import Scores
from branchwise.model.spec import DEFAULT_ENGINE, ModelSpec
from branchwise.quality import letters
from branchwise.quality.checks.suite import engine_for_checks, run_checks
from branchwise.quality.predictions import (
    Prediction,
    attribute,
    check_states,
    decide_predictions,
    make_predictions,
)
from branchwise.quality.results import Checks
from branchwise.remote.address import Endpoint

_RECORDS_AT_A_TIME = 128
LOG_SECONDS = 20

logger = logging.getLogger(__name__)


def progress_seconds() -> float:
    """A log file gets a line now and then, and none from a short job."""
    return 0.1 if sys.stderr.isatty() else LOG_SECONDS


def read_record(spec: ModelSpec, record: Record) -> Record:
    """Returns a record with its state as the model, its guard and any later tier read it."""
    state = read_state(spec, record.state)
    return record if state is record.state else record.model_copy(update={"state": state})


def render_record(renderer: Renderer, read: Record) -> Rendered:
    """Renders a record from `read_record`, with its questions redacted as a request's would be."""
    if renderer.spec.redact:
        redact = Redactor(renderer.spec.redact).question
        read = read.model_copy(update={"questions": {name: redact(q) for name, q in read.questions.items()}})
    return renderer.render_record(read)


def score_records(engine: Engine, records: SourcedRecords) -> Iterator[Scores]:
    """Yields the scores of records from `read_record`, some at a time."""
    for start in range(0, len(records), _RECORDS_AT_A_TIME):
        rendered = []
        states = []
        for place, record in records[start : start + _RECORDS_AT_A_TIME]:
            with error_prefix(place):
                rendered.append(render_record(engine.renderer, record))
            states += record.prefixes()
        yield engine.add_vectors(engine.logits(rendered), states)


def _predict(
    spec: ModelSpec, records: SourcedRecords, score: Callable[[SourcedRecords], Iterable[Scores]]
) -> Iterator[list[Prediction]]:
    read = []
    for place, record in records:
        with error_prefix(place):
            read.append((place, read_record(spec, record)))
    remaining = iter(read)
    for scores in score(read):
        start = 0
        for rows, (place, record) in zip(scores, remaining, strict=False):
            vectors = None if scores.vectors is None else scores.vectors[start:]
            yield list(make_predictions(place, record, rows, vectors))
            start += record.num_prefixes


def predict_records(engine: Engine, records: SourcedRecords) -> Iterator[list[Prediction]]:
    """Yields each record's predictions."""
    return _predict(engine.renderer.spec, records, partial(score_records, engine))


def _untrained(model: ResolvedModel) -> ResolvedModel:
    """Returns the model's backbone alone. A new `joint` head has no opinion, so that is read `apart`."""
    spec = model.manifest.spec
    traits = get_traits(spec)
    if not (traits.has_deep_head or traits.is_imported):
        return ResolvedModel.untrained(spec.model_copy(update={"layers": None}))
    return fetch_model(BaseRef(spec.backbone.pinned_name))


def find_escalated(model: ResolvedModel, predictions: Sequence[Prediction], threshold: float) -> list[bool]:
    """Returns whether each of a model's own answers would go to the next tier, under that threshold."""
    escalated: set[int] = set()
    tier = replace(model.tier, threshold=threshold)
    for rows, _, decisions in decide_predictions(tier, model.questions, predictions):
        if decisions.reasons_NQ is not None:
            escalated.update(compress(rows, decisions.reasons_NQ[:, 0]))
    return [row in escalated for row in range(len(predictions))]


def _find_out_of_fold(model: ResolvedModel, records: SourcedRecords) -> list[list[np.ndarray | None]]:
    """Returns each record's cross-validated logits, in its predictions' order. None where there are none."""
    out_of_fold = read_out_of_fold(model)
    found = []
    for _, record in records:
        blank = [None] * record.num_prefixes
        by_question = (out_of_fold.find(record, question) or blank for question in record.questions.values())
        found.append(list(chain.from_iterable(zip(*by_question, strict=True))))
    return found


def _asked_alone(prediction: Prediction) -> Record:
    questions = {prediction.question_id: prediction.question}
    return prediction.record.model_copy(
        update={"state": prediction.state, "questions": questions, "conversation": False}
    )


def _ask_endpoint(endpoint: Endpoint, predictions: list[Prediction]) -> list[Prediction]:
    from branchwise.remote.asking import ask

    if predictions:
        logger.info("Asking %s %s questions", endpoint.url, f"{len(predictions):,}")
    asked = [{own.question_id: recall_question(content_json(own.question))} for own in predictions]
    requests = [
        Request.model_construct(state=own.state, questions=one)
        for own, one in zip(predictions, asked, strict=True)
    ]
    answered = []
    for own, reply in zip(predictions, ask(endpoint, requests), strict=True):
        if not isinstance(reply, Response):
            raise BranchwiseError(f"{own.place}: {endpoint.url} gave no answer. {reply.cause}.")
        chances = get_probabilities(reply.answers[own.question_id])
        logits = torch.tensor([chances[name] for name in own.question.outcomes]).clamp(min=1e-6).log()
        theirs = replace(own, logits=logits, calibration=UNCALIBRATED, backbone_logits=None)
        answered.append(replace(theirs, own_answer=own.answer, later_warnings=reply.x_warnings))
    return answered


class Predictor(ABC):
    """Runs models, in this process or elsewhere. Everything that measures a model goes through one."""

    @abstractmethod
    def score(self, model: ResolvedModel, records: SourcedRecords) -> Iterable[Scores]:
        """Does as `score_records`."""

    @abstractmethod
    def checks(self, model: ResolvedModel, records: SourcedRecords, effort: int = 1) -> Checks: ...

    @abstractmethod
    def ask_by_letter(self, model: ResolvedModel, predictions: list[Prediction], max_questions: int) -> None:
        """Sets `letter_is_right` on up to `max_questions` predictions of each task."""

    @abstractmethod
    def explain(self, model: ResolvedModel, predictions: list[Prediction]) -> list[list[Wire]]:
        """Returns the spans that speak for each prediction's answer, even if a fold's fit gave that."""

    def get_speed(self, model: ResolvedModel) -> Speed | None:
        """Returns how fast the model has answered so far, if that was measured."""
        return None

    def predict(self, model: ResolvedModel, records: SourcedRecords) -> list[Prediction]:
        """Returns the answers that callers would get, some of which may be a larger model's."""
        return self.escalated(model, self.predict_alone(model, records))

    def escalated(self, model: ResolvedModel, predictions: list[Prediction]) -> list[Prediction]:
        """Returns the model's own predictions, with a later tier's in place of those that it escalates."""
        attribute(predictions, model.manifest)
        if not model.manifest.escalation:
            return predictions
        are_left = find_escalated(model, predictions, model.tier.threshold or 0)
        theirs = iter(self.by_the_larger(model, list(compress(predictions, are_left))))
        return [next(theirs) if is_left else own for own, is_left in zip(predictions, are_left, strict=True)]

    def by_the_larger(self, model: ResolvedModel, predictions: list[Prediction]) -> list[Prediction]:
        """Returns the larger model's answers to the same questions."""
        if model.endpoint:
            return _ask_endpoint(model.endpoint, predictions)
        larger = model.larger()
        assert larger
        return self.escalated(larger, self._ask(larger, predictions))

    def _ask(self, later: ResolvedModel, predictions: list[Prediction]) -> list[Prediction]:
        if not predictions:
            return []
        logger.info("Asking %s %s questions", later.uri, f"{len(predictions):,}")
        answers = self.predict_alone(later, [(each.place, _asked_alone(each)) for each in predictions])
        warnings = check_states(later.guard, answers)
        return [
            replace(
                own,
                logits=theirs.logits,
                calibration=theirs.calibration or later.tier.calibration,
                backbone_logits=None,
                own_answer=own.answer,
                later_warnings=said,
            )
            for own, theirs, said in zip(predictions, answers, warnings, strict=True)
        ]

    def predict_alone(self, model: ResolvedModel, records: SourcedRecords) -> list[Prediction]:
        """Returns the model's own answers. For a training record, cross-validated ones if it has them."""
        stored = _find_out_of_fold(model, records)
        found = {row: torch.tensor(own) for row, own in enumerate(chain(*stored)) if own is not None}
        is_rounded = bool(found) and model.manifest.precision not in (None, "fp32")
        if is_rounded or len(found) < sum(map(len, stored)):
            predictions = self._ask_backbone(model, records)
        else:
            predictions = [
                prediction
                for (place, record), rows in zip(records, stored, strict=True)
                for prediction in make_predictions(
                    place, read_record(model.manifest.spec, record), [own for own in rows if own is not None]
                )
            ]
        if is_rounded:  # the folds were in fp32, so each answer takes on what the precision does to that row
            exact = self._ask_backbone(model.with_manifest(precision="fp32"), records)
            found = {row: own + predictions[row].logits - exact[row].logits for row, own in found.items()}
        for row, logits in found.items():
            predictions[row] = replace(predictions[row], logits=logits, is_cross_validated=True)
        return let_words_answer(model, predictions)

    def predict_as_served(self, model: ResolvedModel, records: SourcedRecords) -> list[Prediction]:
        """Returns the model's own answers as callers get them, whether or not it trained on the records."""
        return let_words_answer(model, self._ask_backbone(model, records))

    def _ask_backbone(self, model: ResolvedModel, records: SourcedRecords) -> list[Prediction]:
        every = progress_seconds()
        progress = tqdm(
            _predict(model.manifest.spec, records, partial(self.score, model)),
            "Scoring",
            len(records),
            leave=False,
            unit="record",
            mininterval=every,
            miniters=_RECORDS_AT_A_TIME,  # they arrive together, so only then is the rate right
            delay=every,
        )
        return [prediction for own in progress for prediction in own]


class LocalPredictor(Predictor):
    """Runs models in this process, one engine at a time, so comparing two needs the memory of one."""

    def __init__(self, vectors: dict[str, KnownVectors] | None = None) -> None:
        self._vectors = vectors or {}
        self._engines: dict[str, Engine] = {}
        self._num_records: dict[str, int] = defaultdict(int)
        self._seconds: dict[str, float] = defaultdict(float)

    def score(self, model: ResolvedModel, records: SourcedRecords) -> Iterator[Scores]:
        engine = self._engine(model)
        started = time.perf_counter()
        for scores in score_records(engine, records):
            self._seconds[model.uri] += time.perf_counter() - started
            self._num_records[model.uri] += len(scores)
            yield scores
            started = time.perf_counter()

    def get_speed(self, model: ResolvedModel) -> Speed | None:
        if not self._num_records[model.uri]:
            return None
        compute = model.compute("auto")
        device = compute.device_name() if compute.is_gpu else "the CPU"
        return Speed(records_a_second=self._num_records[model.uri] / self._seconds[model.uri], device=device)

    def checks(self, model: ResolvedModel, records: SourcedRecords, effort: int = 1) -> Checks:
        logger.info("Checking the mechanism")
        self._release()
        plain = [record for _, record in records]
        try:
            # bf16 rounds each pack its own way, by more than the checks allow.
            network = model.load("int8" if model.manifest.precision == "int8" else "fp32")
            return run_checks(engine_for_checks(network, plain, effort), plain, effort)
        finally:
            gc.collect()  # before another engine needs the memory

    def ask_by_letter(self, model: ResolvedModel, predictions: list[Prediction], max_questions: int) -> None:
        if not max_questions:
            return
        logger.info("Asking the untrained backbone")
        try:
            untrained = self._engine(_untrained(model))
            letters.ask_by_letter(untrained, predictions, max_questions)
        except InputError as error:  # a fully tuned model can do without its backbone
            logger.warning("Warning: there is no letter-logit baseline. %s", error)

    def explain(self, model: ResolvedModel, predictions: list[Prediction]) -> list[list[Wire]]:
        loaded = LoadedModel(model.with_manifest(escalation=None), DEFAULT_ENGINE, self._engine(model))
        explanations = []
        for prediction in predictions:
            question = prediction.question
            given = {"answers": {"q": {"probabilities": {question.outcomes[prediction.answer]: 1.0}}}}
            response = loaded.explain(prediction.state, model.questions.prepare({"q": question}), given)
            explanations.append(response["answers"]["q"]["x_explanation"])
        return explanations

    def bind(self, model: ResolvedModel, questions: Mapping[str, Question]) -> Binding:
        """Returns what holds a state to the model's limits."""
        return Binding(self._engine(model).renderer, questions)

    def state_encoder(self, model: ResolvedModel) -> EncodeStates:
        """Returns what makes the guard's vectors. The model must have topics."""
        engine = self._engine(model)
        return engine.encode_states or reuse_vectors(self._vectors.get(model.uri, {}), state_encoder(engine))

    def _engine(self, model: ResolvedModel) -> Engine:
        key = f"{model.uri} {model.manifest.precision}"
        if key not in self._engines:
            self._release()
            self._engines[key] = model.engine()
        return self._engines[key]

    def _release(self) -> None:
        if self._engines:
            self._engines.clear()
            gc.collect()
