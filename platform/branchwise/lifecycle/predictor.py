"""Running a model over labelled records."""

import gc
import logging
import math
import sys
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from branchwise.artifacts.ref import BaseRef
from branchwise.contract.records import Record, SourcedRecords
from branchwise.contract.redaction import Redactor
from branchwise.decision.tiers import doubts, reason_for
from branchwise.errors import InputError, error_prefix
from branchwise.lifecycle.results.evaluation import Speed
from branchwise.loading.resolve import ResolvedModel, fetch_model, read_state
from branchwise.loading.topics import EncodeStates, state_encoder
from branchwise.model.engine import Engine
from branchwise.model.spec import ModelSpec
from branchwise.quality import letters
from branchwise.quality.checks.suite import engine_for_checks, run_checks
from branchwise.quality.predictions import Prediction, predictions_of

_RECORDS_AT_A_TIME = 128
LOG_SECONDS = 20

logger = logging.getLogger(__name__)


def progress_seconds() -> float:
    """A log file gets a line now and then, and none from a short job."""
    return 0.1 if sys.stderr.isatty() else LOG_SECONDS


def read_record(spec: ModelSpec, record: Record) -> Record:
    """Returns a record as the model would read it in a request. Its labels may no longer fit."""
    if isinstance(record.state, str) and not spec.redact:
        return record
    redactor = Redactor(spec.redact)
    questions = {name: redactor.question(question) for name, question in record.questions.items()}
    return record.model_copy(update={"state": read_state(spec, record.state), "questions": questions})


def logits_of(engine: Engine, records: SourcedRecords) -> Iterator[list[Tensor]]:
    for start in range(0, len(records), _RECORDS_AT_A_TIME):
        rendered = []
        states = []
        for place, record in records[start : start + _RECORDS_AT_A_TIME]:
            with error_prefix(place):
                read = read_record(engine.renderer.spec, record)
                rendered.append(engine.renderer.render_record(read))
                states.append(read.prefixes())
        yield from engine.with_vectors(engine.logits(rendered), states)


def _untrained(model: ResolvedModel) -> ResolvedModel:
    """Returns the model's backbone alone. A new `joint` head has no opinion, so that is read `apart`."""
    spec = model.manifest.spec
    if spec.layout != "joint" and not spec.is_foreign:
        return ResolvedModel.untrained(spec.model_copy(update={"layers": None}))
    return fetch_model(BaseRef(spec.backbone.pinned_name))


def is_escalated(model: ResolvedModel, prediction: Prediction, below: float) -> bool:
    question = prediction.question
    warnings = model.guard.warnings(prediction.state, prediction.vector) if model.guard else []
    state_doubts = doubts(model.manifest, warnings, question.outcomes[prediction.answer])
    top = math.exp(prediction.log_probabilities(model.manifest.temperatures).max())
    return bool(reason_for(state_doubts, model.questions.standing(question).warnings, top, below))


def _asked_alone(prediction: Prediction) -> Record:
    questions = {prediction.question_id: prediction.question}
    return prediction.record.model_copy(
        update={"state": prediction.state, "questions": questions, "conversation": False}
    )


class Predictor(ABC):
    """Runs models, in this process or elsewhere. Everything that measures a model goes through one."""

    @abstractmethod
    def logits(self, model: ResolvedModel, records: SourcedRecords) -> Iterable[list[Tensor]]:
        """Returns each question's raw logits, for each record in order."""

    @abstractmethod
    def checks(self, model: ResolvedModel, records: SourcedRecords, effort: int = 1) -> dict[str, Any]: ...

    @abstractmethod
    def ask_by_letter(self, model: ResolvedModel, predictions: list[Prediction], most: int) -> None:
        """Sets `letter_is_right` on up to `most` predictions of each task."""

    def speed_of(self, model: ResolvedModel) -> Speed | None:
        """Returns how fast the model has answered so far, if that was measured."""
        return None

    def predict(self, model: ResolvedModel, records: SourcedRecords) -> list[Prediction]:
        """Returns the answers that callers would get, some of which may be a larger model's."""
        return self.escalated(model, self.predict_alone(model, records))

    def escalated(self, model: ResolvedModel, predictions: list[Prediction]) -> list[Prediction]:
        """Returns the model's own predictions, with the larger one's in place of those that it hands up."""
        escalation = model.manifest.escalation
        if not escalation:
            return predictions
        rows = [row for row, each in enumerate(predictions) if is_escalated(model, each, escalation.below)]
        larger = dict(zip(rows, self.by_the_larger(model, [predictions[row] for row in rows]), strict=True))
        return [larger.get(row, own) for row, own in enumerate(predictions)]

    def by_the_larger(self, model: ResolvedModel, predictions: list[Prediction]) -> list[Prediction]:
        """Returns the larger model's answers to the same questions, as if `model` had given them."""
        larger = model.larger()
        assert larger
        if not predictions:
            return []
        logger.info("Asking %s %s questions", larger.uri, f"{len(predictions):,}")
        records = [(each.place, _asked_alone(each)) for each in predictions]
        answers = []
        for own, theirs in zip(predictions, self.predict_alone(larger, records), strict=True):
            # Scaled so that the small model's temperature gives the larger one's probabilities.
            temperature = model.manifest.temperatures.temperature_for(own.type, len(own.logits))
            logits = temperature * torch.from_numpy(theirs.log_probabilities(larger.manifest.temperatures))
            answers.append(replace(own, logits=logits, own_answer=own.answer))
        return answers

    def predict_alone(self, model: ResolvedModel, records: SourcedRecords) -> list[Prediction]:
        pairs = zip(records, self.logits(model, records), strict=True)
        predictions: list[Prediction] = []
        spec = model.manifest.spec
        every = progress_seconds()
        progress = tqdm(
            pairs,
            "Scoring",
            len(records),
            leave=False,
            unit="record",
            mininterval=every,
            miniters=_RECORDS_AT_A_TIME,  # they arrive together, so only then is the rate right
            delay=every,
        )
        for (place, record), rows in progress:
            # The guard and the larger model get the state as this one read it.
            if (state := read_state(spec, record.state)) != record.state or not isinstance(state, str):
                record = record.model_copy(update={"state": state})
            predictions += predictions_of(place, record, rows)
        return predictions


class LocalPredictor(Predictor):
    """Runs models in this process, one engine at a time, so comparing two needs the memory of one."""

    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}
        self._num_records: dict[str, int] = defaultdict(int)
        self._seconds: dict[str, float] = defaultdict(float)

    def logits(self, model: ResolvedModel, records: SourcedRecords) -> Iterator[list[Tensor]]:
        engine = self._engine(model)
        started = time.perf_counter()
        for rows in logits_of(engine, records):
            self._seconds[model.uri] += time.perf_counter() - started
            self._num_records[model.uri] += 1
            yield rows
            started = time.perf_counter()

    def speed_of(self, model: ResolvedModel) -> Speed | None:
        if not self._num_records[model.uri]:
            return None
        compute = model.compute("auto")
        device = compute.device_name() if compute.is_gpu else "the CPU"
        return Speed(records_a_second=self._num_records[model.uri] / self._seconds[model.uri], device=device)

    def checks(self, model: ResolvedModel, records: SourcedRecords, effort: int = 1) -> dict[str, Any]:
        logger.info("Checking the mechanism")
        self._release()
        plain = [record for _, record in records]
        try:
            # bf16 rounds each pack its own way, by more than the checks allow.
            network = model.load("int8" if model.manifest.precision == "int8" else "fp32")
            return run_checks(engine_for_checks(network, plain, effort), plain, effort)
        finally:
            gc.collect()  # before another engine needs the memory

    def ask_by_letter(self, model: ResolvedModel, predictions: list[Prediction], most: int) -> None:
        if not most:
            return
        logger.info("Asking the untrained backbone")
        try:
            untrained = self._engine(_untrained(model))
            letters.ask_by_letter(untrained, predictions, most)
        except InputError as error:  # a fully tuned model can do without its backbone
            logger.warning("Warning: there is no letter-logit baseline. %s", error)

    def state_encoder(self, model: ResolvedModel) -> EncodeStates:
        """Returns what makes the guard's vectors. The model must have topics."""
        engine = self._engine(model)
        return engine.encode_states or state_encoder(engine)

    def _engine(self, model: ResolvedModel) -> Engine:
        if model.uri not in self._engines:
            self._release()
            self._engines[model.uri] = model.engine()
        return self._engines[model.uri]

    def _release(self) -> None:
        if self._engines:
            self._engines.clear()
            gc.collect()
