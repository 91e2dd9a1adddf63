"""Running a model over labelled records."""

import gc
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from tqdm import tqdm

from branchwise.artifacts.ref import BaseRef
from branchwise.contract.records import SourcedRecords
from branchwise.errors import InputError, error_prefix
from branchwise.lifecycle.resolve import ResolvedModel, fetch_model
from branchwise.model.engine import Engine
from branchwise.quality import letters
from branchwise.quality.checks.suite import engine_for_checks, run_checks
from branchwise.quality.predictions import Prediction, predictions_of

_RECORDS_AT_A_TIME = 128
LOG_SECONDS = 20

logger = logging.getLogger(__name__)


def progress_seconds() -> float:
    """A log file gets a line now and then, and none from a short job."""
    return 0.1 if sys.stderr.isatty() else LOG_SECONDS


def logits_of(engine: Engine, records: SourcedRecords) -> Iterator[list[Tensor]]:
    for start in range(0, len(records), _RECORDS_AT_A_TIME):
        rendered = []
        for place, record in records[start : start + _RECORDS_AT_A_TIME]:
            with error_prefix(place):
                rendered.append(engine.renderer.render_record(record))
        yield from engine.logits(rendered)


def _untrained(model: ResolvedModel) -> ResolvedModel:
    """Returns the model's backbone alone. A new `joint` head has no opinion, so that is read `apart`."""
    spec = model.manifest.spec
    if spec.layout != "joint" and not spec.is_foreign:
        return ResolvedModel.untrained(spec.model_copy(update={"layers": None}))
    return fetch_model(BaseRef("@".join(filter(None, [spec.backbone.name, spec.backbone.revision]))))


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

    def predict(self, model: ResolvedModel, records: SourcedRecords) -> list[Prediction]:
        pairs = zip(records, self.logits(model, records), strict=True)
        predictions: list[Prediction] = []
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
            predictions += predictions_of(place, record, rows)
        return predictions


class LocalPredictor(Predictor):
    """Runs models in this process, one engine at a time, so comparing two needs the memory of one."""

    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}

    def logits(self, model: ResolvedModel, records: SourcedRecords) -> Iterable[list[Tensor]]:
        return logits_of(self._engine(model), records)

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

    def _engine(self, model: ResolvedModel) -> Engine:
        if model.uri not in self._engines:
            self._release()
            self._engines[model.uri] = model.engine()
        return self._engines[model.uri]

    def _release(self) -> None:
        if self._engines:
            self._engines.clear()
            gc.collect()
