"""Pairing a model with a larger one, and choosing on calibration data where the line between them is."""

import logging
import math

import numpy as np

from branchwise.artifacts.ref import BaseRef, ForeignRef, VersionRef
from branchwise.contract.records import SourcedRecords
from branchwise.errors import InputError
from branchwise.formats.manifest import Escalation
from branchwise.lifecycle.evaluate import evaluation_of
from branchwise.lifecycle.predictor import LocalPredictor, Predictor, is_escalated
from branchwise.lifecycle.records import (
    Data,
    calibration_records,
)
from branchwise.lifecycle.results import ModelResult
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.revisions import register_successor, store
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.quality import truth
from branchwise.quality.calibration import profiles_of
from branchwise.quality.predictions import Prediction

DEFAULT_SHARE = 0.1
# Towards a target accuracy, the larger model is asked this share of the questions at a time.
_STEP = 0.1

logger = logging.getLogger(__name__)


def escalation_to(name: str, share: float | None, accuracy: float | None) -> Escalation:
    """Pins the larger model. The cut is not chosen yet."""
    larger = fetch_model(name)
    if larger.manifest.escalation:
        raise InputError(
            f"{larger.uri} escalates to {larger.manifest.escalation.to}, and a question is handed up only "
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
        created=None if isinstance(larger.ref, BaseRef | ForeignRef) else larger.manifest.created,
        fingerprint=larger.fingerprint,
        share=DEFAULT_SHARE if share is None and accuracy is None else share,
        accuracy=accuracy,
    )


def _num_right(predictions: list[Prediction]) -> np.ndarray:
    """Returns how many are right among the first 0, 1, 2 and so on."""
    return np.cumsum([0, *(each.answer == each.gold for each in predictions)])


def _enough_for(
    target: float, model: ResolvedModel, ranked: list[Prediction], fewest: int, predictor: Predictor
) -> tuple[int, list[Prediction]]:
    """Returns how many of the first must be escalated to reach the target, and the larger one's answers."""
    own = _num_right(ranked)
    larger = predictor.by_the_larger(model, ranked[:fewest])
    while True:
        accuracies = (own[-1] - own[: len(larger) + 1] + _num_right(larger))[fewest:] / len(ranked)
        if accuracies.max() >= target:
            return fewest + int(np.argmax(accuracies >= target)), larger
        if len(larger) == len(ranked):
            logger.warning(
                "Warning: the pair cannot reach %g on these records. The cut is where it does best, %.3f.",
                target,
                accuracies.max(),
            )
            return fewest + int(accuracies.argmax()), larger
        larger += predictor.by_the_larger(model, ranked[len(larger) :][: math.ceil(_STEP * len(ranked))])


def with_cut(model: ResolvedModel, predictions: list[Prediction], predictor: Predictor) -> ResolvedModel:
    """Returns a calibrated model with the cut that meets its target. `predictions` are its own."""
    escalation = model.manifest.escalation
    if not escalation:
        return model
    if escalation.fingerprint is None and (unpinned := model.larger()):
        escalation = escalation.model_copy(update={"fingerprint": unpinned.fingerprint})
        model = model.with_manifest(escalation=escalation)
    calibration = model.manifest.temperatures
    predictions = truth.to_judge_on(predictions)
    # Those that go up whatever the cut come first, and then the least sure.
    tops = [
        -1.0 if is_escalated(model, each, 0) else math.exp(each.log_probabilities(calibration).max())
        for each in predictions
    ]
    ranked = [predictions[row] for row in np.argsort(tops, kind="stable")]
    tops.sort()
    forced = tops.count(-1.0)
    if escalation.accuracy is None:
        count = max(forced, math.floor((escalation.share or 0) * len(ranked) + 1e-9))
        larger = predictor.by_the_larger(model, ranked[:count])
    else:
        count, larger = _enough_for(escalation.accuracy, model, ranked, forced, predictor)
    below = 0.0
    if count > forced:
        below = (tops[count - 1] + tops[count]) / 2 if count < len(tops) else 1.0
    logger.info(
        "Questions are escalated under a top probability of %.3f: %.1f%% of those in calibration.",
        below,
        100 * count / len(ranked),
    )
    # Live traffic is compared with these, and there the pair answers.
    profiles = profiles_of([*larger[:count], *ranked[count:]], calibration)
    return model.with_manifest(
        escalation=escalation.model_copy(update={"below": below}),
        calibration=calibration.model_copy(update={"profiles": profiles}),
    )


def set_escalation(
    name: str, data: Data, to: str | None, share: float | None, accuracy: float | None, is_dry_run: bool
) -> Evaluation:
    """Pairs a model with a larger one, and chooses the cut. With no `to`, it keeps the one that it has."""
    model = fetch_model(name)
    if not model.manifest.calibration:
        raise InputError(f"{model.uri} is not calibrated, so it cannot tell when it is unsure. Calibrate it.")
    earlier = model.manifest.escalation
    if earlier and share is None and accuracy is None:
        share, accuracy = earlier.share, earlier.accuracy
    to = to or (earlier.to if earlier else None)
    if not to:
        raise InputError(f"{model.uri} escalates to no model yet. Name one with --to.")
    escalation = escalation_to(to, share, accuracy)
    if escalation.to == model.uri:
        raise InputError(f"{model.uri} cannot escalate to itself. Name a larger model.")
    model = model.with_manifest(escalation=escalation)
    records = calibration_records(model, data)
    predictor = LocalPredictor()
    predictions = predictor.predict_alone(model, records)
    model = with_cut(model, predictions, predictor)
    evaluation = evaluation_of(model, predictor.escalated(model, predictions))
    if not is_dry_run:
        evaluation.model = _stored_anew(model, evaluation.headline("calibration"), records)
    return evaluation


def stop_escalating(name: str) -> ModelResult:
    model = fetch_model(name)
    if not (model.manifest.escalation and model.manifest.calibration):
        raise InputError(f"{model.uri} escalates to no model.")
    # The profiles are the pair's, so the model alone would seem to have drifted from them.
    calibration = model.manifest.calibration.model_copy(update={"profiles": {}})
    return ModelResult(model=_stored_anew(model.with_manifest(escalation=None, calibration=calibration), {}))


def _stored_anew(model: ResolvedModel, metrics: dict[str, float], fitted_on: SourcedRecords = ()) -> str:
    """Stores a model that answers otherwise than its parent, and so keeps none of that one's figures."""
    escalation = model.manifest.escalation
    change = f"escalating to {escalation.to}" if escalation else "no longer escalating"
    if isinstance(model.ref, VersionRef):
        return register_successor(model, change, model.guard, metrics, fitted_on)
    return store(model, change, model.guard, metrics)
