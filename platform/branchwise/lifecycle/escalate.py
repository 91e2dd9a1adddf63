"""Pairing a model with a larger one, and choosing on calibration data where the line between them is."""

import logging

from branchwise.artifacts.ref import BaseRef, ImportedRef
from branchwise.contract.results import ModelResult
from branchwise.errors import InputError
from branchwise.formats.manifest import Escalation
from branchwise.lifecycle.evaluate import build_evaluation
from branchwise.lifecycle.fit import FitData, fit, fit_guard, fit_temperatures, fit_topics
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import Data, calibration_records
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.revisions import store
from branchwise.loading.resolve import fetch_model

DEFAULT_SHARE = 0.1

logger = logging.getLogger(__name__)


def pin_larger_model(name: str, share: float | None, accuracy: float | None) -> Escalation:
    """Pins the larger model. The threshold is not chosen yet."""
    larger = fetch_model(name)
    if larger.manifest.escalation:
        raise InputError(
            f"{larger.uri} escalates to {larger.manifest.escalation.to}, and a question is escalated only "
            "once. Name that one."
        )
    if not larger.manifest.calibration:
        logger.warning(
            "Warning: %s is not calibrated, so the probabilities of escalated answers may mislead.",
            larger.uri,
        )
    return Escalation(
        to=larger.uri,
        # Each machine makes their manifest anew, so its date tells nothing.
        created=None if isinstance(larger.ref, BaseRef | ImportedRef) else larger.manifest.created,
        fingerprint=larger.fingerprint,
        share=DEFAULT_SHARE if share is None and accuracy is None else share,
        accuracy=accuracy,
    )


def set_escalation(
    name: str, data: Data, to: str | None, share: float | None, accuracy: float | None, is_dry_run: bool
) -> Evaluation:
    """Pairs a model with a larger one, and fits the threshold. With no `to`, it keeps its larger model."""
    model = fetch_model(name)
    if not model.manifest.calibration:
        raise InputError(f"{model.uri} is not calibrated, so it cannot tell when it is unsure. Calibrate it.")
    earlier = model.manifest.escalation
    if earlier and share is None and accuracy is None:
        share, accuracy = earlier.share, earlier.accuracy
    to = to or (earlier.to if earlier else None)
    if not to:
        raise InputError(f"{model.uri} escalates to no model yet. Name one with --to.")
    escalation = pin_larger_model(to, share, accuracy)
    if escalation.to == model.uri:
        raise InputError(f"{model.uri} cannot escalate to itself. Name a larger model.")
    model = model.with_manifest(escalation=escalation)
    records = calibration_records(model, data)
    predictor = LocalPredictor()
    predictions = predictor.predict_alone(model, records)
    unchanged = (fit_temperatures, fit_guard, fit_topics)
    model = fit(model, FitData(predictions, predictor), skip=unchanged)
    evaluation = build_evaluation(model, predictor.escalated(model, predictions))
    if not is_dry_run:
        evaluation.model = store(
            model, f"escalating to {escalation.to}", evaluation.headline("calibration"), records
        )
    return evaluation


def stop_escalating(name: str) -> ModelResult:
    model = fetch_model(name)
    if not (model.manifest.escalation and model.manifest.calibration):
        raise InputError(f"{model.uri} escalates to no model.")
    # The profiles are the pair's, so the model alone would seem to have drifted from them.
    calibration = model.manifest.calibration.model_copy(update={"profiles": {}})
    alone = model.with_manifest(escalation=None, calibration=calibration)
    return ModelResult(model=store(alone, "no longer escalating", {}))
