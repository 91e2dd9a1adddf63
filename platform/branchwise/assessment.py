"""Running a model over labelled records."""

import gc
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from branchwise.contract.records import Record
from branchwise.datasets import Split, local_data, read_records
from branchwise.errors import InputError, located
from branchwise.evaluation import letters, metrics, thresholds
from branchwise.evaluation.checks import engine_for_checks, run_checks
from branchwise.evaluation.prediction import Placed, Prediction, predictions_of
from branchwise.locate import Located
from branchwise.model.engine import Engine
from branchwise.model.manifest import Manifest

HEADLINE = ("accuracy", "nll", "brier", "ece")
_RECORDS_AT_A_TIME = 128

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MappedRows:
    """Records that were made from a user's own file, whose rows the model may well have trained on."""

    name: str
    records: Placed

    def __str__(self) -> str:
        return self.name


Data = str | Path | MappedRows


def labelled_only(records: Iterable[tuple[str, Record]]) -> tuple[Placed, int]:
    """Also how many questions were left out. Feedback does not say which answer was right."""
    kept, left_out = [], 0
    for place, record in records:
        labelled = {name: question for name, question in record.questions.items() if question.is_labelled}
        left_out += len(record.questions) - len(labelled)
        if labelled:
            record.questions = labelled
            kept.append((place, record))
    return kept, left_out


def load_records(data: Data, split: Split) -> Placed:
    given = data.records if isinstance(data, MappedRows) else read_records(local_data(data), split)
    records, left_out = labelled_only(given)
    if left_out:
        logger.warning("Warning: %d questions have only feedback, and are left out.", left_out)
    if not records:
        raise InputError(
            f"{data} holds no labelled records. Give a JSON Lines file, or an ingested {split} split."
        )
    return records


def logits_of(engine: Engine, records: Placed) -> Iterator[list[Tensor]]:
    for start in range(0, len(records), _RECORDS_AT_A_TIME):
        rendered = []
        for place, record in records[start : start + _RECORDS_AT_A_TIME]:
            with located(place):
                rendered.append(engine.renderer.render_record(record))
        yield from engine.logits(rendered)


class Assessor:
    """It holds one engine at a time, so comparing models needs the memory of one."""

    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}

    def engine(self, model: Located) -> Engine:
        if model.uri not in self._engines:
            self.release()
            self._engines[model.uri] = model.engine()
        return self._engines[model.uri]

    def release(self) -> None:
        if self._engines:
            self._engines.clear()
            gc.collect()

    def _logits(self, model: Located, records: Placed) -> Iterable[list[Tensor]]:
        return logits_of(self.engine(model), records)

    def predict(self, model: Located, records: Placed) -> list[Prediction]:
        pairs = zip(records, self._logits(model, records), strict=True)
        shown = tqdm(pairs, "Scoring", len(records), leave=False, unit="record", disable=None)
        return [prediction for placed, rows in shown for prediction in predictions_of(*placed, rows)]

    def checks(self, model: Located, records: Placed, effort: int = 1) -> dict[str, Any]:
        logger.info("Checking the mechanism")
        self.release()
        plain = [record for _, record in records]
        try:
            return run_checks(engine_for_checks(model.load("fp32"), plain, effort), plain, effort)
        finally:
            gc.collect()  # before another engine needs the memory

    def ask_by_letter(self, model: Located, predictions: list[Prediction], most: int) -> None:
        if most:
            spec = model.manifest.spec
            bare = Manifest(name=model.name, spec=spec, weights="none")
            backbone = Located(f"base:{spec.backbone.name}", model.name, bare, None)
            try:
                letters.ask_by_letter(self.engine(backbone), predictions, most)
            except InputError as error:  # a fully tuned model can do without its backbone
                logger.warning("Warning: there is no letter-logit baseline. %s", error)


def results(
    model: Located, predictions: list[Prediction], error_rate: float = metrics.DEFAULT_ERROR_RATE
) -> dict[str, Any]:
    calibration = model.manifest.temperatures
    found: dict[str, Any] = {"model": model.uri, "temperature": calibration.temperature}
    found |= {"finer_temperatures": calibration.finer} | metrics.measure(predictions, calibration, error_rate)
    if guard := model.guard:
        states = {id(prediction.record): prediction.record.state for prediction in predictions}.values()
        found["flagged"] = sum(bool(guard.warnings(state)) for state in states) / len(states)
    return found | {"costs": thresholds.sweep(predictions, model.manifest)}


def trained_on(model: Located, records: Placed) -> list[str]:
    seen = model.trained_states()
    return [place for place, record in records if record.state_hash() in seen]


def unseen(records: Placed, seen: set[int]) -> Placed:
    return [(place, record) for place, record in records if record.state_hash() not in seen]
