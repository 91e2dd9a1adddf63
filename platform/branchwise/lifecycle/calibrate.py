"""Fitting a model's temperatures and its guard on held-out records."""

import logging
import math

from branchwise.contract.records import Record
from branchwise.decision.guard import Guard
from branchwise.formats.manifest import Calibration
from branchwise.lifecycle.escalate import with_cut
from branchwise.lifecycle.evaluate import evaluation_of
from branchwise.lifecycle.predictor import LocalPredictor, read_record
from branchwise.lifecycle.records import (
    Data,
    calibration_records,
    whole_dataset,
)
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.revisions import store
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.loading.topics import MAX_RECORDS, held_out_vectors, known_vectors
from branchwise.quality import calibration, topics
from branchwise.quality.predictions import Prediction

FEW_QUESTIONS = 100
_AT_A_BOUND = {
    calibration.LOWEST_TEMPERATURE: "these records show too few mistakes to tell how sure the model should "
    "be. Calibrate on more, or on harder ones.",
    calibration.HIGHEST_TEMPERATURE: "on these records the model's confidence says little about whether it "
    "is right. Check their labels, or train it on more like them.",
}

logger = logging.getLogger(__name__)


def warn_if_doubtful(fitted: Calibration) -> None:
    if fitted.questions < FEW_QUESTIONS:
        logger.warning(
            "Warning: the temperature rests on only %d questions. Use %d or more before trusting it.",
            fitted.questions,
            FEW_QUESTIONS,
        )
    if fitted.is_agreement:
        logger.warning(
            "Warning: for lack of real labels, its probabilities are calibrated to the teacher's answers. "
            "`branchwise review` picks rows to label."
        )
    for bound, why in _AT_A_BOUND.items():
        if math.isclose(fitted.temperature, bound, rel_tol=1e-4):
            logger.warning("Warning: the temperature stopped at its bound, %.2f: %s", bound, why)


def calibrated(model: ResolvedModel, predictions: list[Prediction]) -> ResolvedModel:
    """Returns the model with temperatures fitted to those predictions. Nothing is stored."""
    return model.with_manifest(calibration=calibration.fit(predictions))


def calibrate(name: str, data: Data) -> Evaluation:
    """Fits temperatures on held-out records, and stores them. The result names where they are."""
    model = fetch_model(name)
    records = calibration_records(model, data)
    predictor = LocalPredictor()
    predictions = predictor.predict_alone(model, records)
    plain = [read_record(model.manifest.spec, record) for _, record in records]
    guard = model.guard.widened(plain) if model.guard else Guard.fit(plain, [])
    if known := guard.profile.topics:
        held_out = held_out_vectors(predictions, known)
        trained = _training_sample(data) if known.limit is None else []
        if trained:
            guard = topics.fitted(
                guard, known_vectors(predictor.state_encoder(model), trained, known), held_out
            )
        elif len(held_out):
            guard = topics.widened(guard, held_out)
    fitted = with_cut(calibrated(model, predictions).with_guard(guard), predictions, predictor)
    warn_if_doubtful(fitted.manifest.temperatures)
    # Without the guard, which now knows these very states and would flag none.
    evaluation = evaluation_of(fitted.with_manifest(profile=None), predictor.escalated(fitted, predictions))
    evaluation.model = store(fitted, "calibrated", guard, evaluation.headline("calibration"), records)
    return evaluation


def _training_sample(data: Data) -> list[Record]:
    dataset = whole_dataset(data)
    return list(dataset.sample("train", MAX_RECORDS)) if dataset else []
