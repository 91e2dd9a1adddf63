"""Pairing a model with a larger one, and choosing on calibration data where the line between them is."""

from branchwise.contract.results import ModelResult
from branchwise.errors import InputError
from branchwise.formats.manifest import Escalation
from branchwise.lifecycle.evaluate import build_evaluation
from branchwise.lifecycle.fit import (
    STEPS,
    FitData,
    fit,
    fit_guard,
    fit_promises,
    fit_temperatures,
    fit_topics,
)
from branchwise.lifecycle.held_out import forget_escalation, read_own_records, set_aside
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promises import target_accuracy, warn_of_unproven
from branchwise.lifecycle.records import Data, calibration_records
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.revisions import store
from branchwise.loading.large import prepare_large
from branchwise.loading.pinning import pin_target
from branchwise.loading.resolve import ResolvedModel, fetch_model, find_model
from branchwise.model.spec import Precision

DEFAULT_SHARE = 0.1


def pin_larger_model(
    name: str,
    share: float | None,
    accuracy: float | None,
    confidence: float | None = None,
    precision: Precision = "auto",
) -> Escalation:
    """Pins the larger model. The threshold is not chosen yet."""
    pinned = pin_target(name, precision)
    pinned.share = DEFAULT_SHARE if share is None and accuracy is None else share
    pinned.accuracy = accuracy
    pinned.promise = None if accuracy is None else target_accuracy(accuracy, confidence)
    return pinned


def _fetch_to_change(name: str) -> ResolvedModel:
    """Returns a model whose larger one is about to go, and so need not be trusted."""
    model = find_model(name)
    return (model if model.endpoint else fetch_model(name)).with_manifest(takeover=None)


def set_escalation(
    name: str,
    data: Data,
    to: str | None,
    share: float | None,
    accuracy: float | None,
    is_dry_run: bool,
    confidence: float | None = None,
    precision: Precision | None = None,
) -> Evaluation:
    """Pairs a model with a larger one, and fits the threshold. With no `to`, it keeps its larger model."""
    model = _fetch_to_change(name) if to else fetch_model(name).with_manifest(takeover=None)
    if not model.manifest.calibration:
        raise InputError(f"{model.uri} is not calibrated, so it cannot tell when it is unsure. Calibrate it.")
    earlier = model.manifest.escalation
    if earlier and share is None and accuracy is None:
        share, accuracy = earlier.share, earlier.accuracy
        confidence = confidence or (earlier.promise.confidence if earlier.promise else None)
    if confidence and accuracy is None:
        raise InputError("--confidence is that of --accuracy, so give that too.")
    if earlier and to is None:
        to, precision = earlier.to, precision or earlier.precision
    if not to:
        raise InputError(f"{model.uri} escalates to no model yet. Name one with --to.")
    escalation = pin_larger_model(to, share, accuracy, confidence, precision or "auto")
    if escalation.to == model.uri:
        raise InputError(f"{model.uri} cannot escalate to itself. Name a larger model.")
    model = forget_escalation(model.with_manifest(escalation=escalation))
    prepare_large(model, "fp32")  # which advises only on the larger one
    records = fitted_on = promised = calibration_records(model, data)
    if accuracy is None or any(policy.promises for policy in model.manifest.policies):
        model, fitted_on, promised = set_aside(model, records, "escalation")
    predictor = LocalPredictor()
    predictions = predictor.predict_alone(model, fitted_on)
    unchanged = (fit_temperatures, fit_guard, fit_topics)
    model = fit(model, FitData(predictions, predictor, promised=promised), skip=unchanged)
    warn_of_unproven(model.manifest)
    evaluation = build_evaluation(model, predictor.escalated(model, predictions))
    if not is_dry_run:
        evaluation.model = store(
            model, f"escalating to {escalation.to}", evaluation.headline("calibration"), records
        )
    return evaluation


def stop_escalating(name: str, data: Data | None = None) -> ModelResult:
    """Stores the model alone. The pair's promises are fitted again, on `data` or on its own rows."""
    model = _fetch_to_change(name)
    if not (model.manifest.escalation and model.manifest.calibration):
        raise InputError(f"{model.uri} escalates to no model.")
    # The profiles are the pair's, so the model alone would seem to have drifted from them.
    calibration = model.manifest.calibration.model_copy(update={"profiles": {}})
    alone = forget_escalation(model.with_manifest(escalation=None, calibration=calibration))
    if alone.manifest.promises:
        records = read_own_records(alone) if data is None else calibration_records(alone, data)
        alone = fit(alone, FitData([], promised=records), skip=set(STEPS) - {fit_promises})
        warn_of_unproven(alone.manifest)
    return ModelResult(model=store(alone, "no longer escalating", {}))
