"""The fitting sequence: all that a version learns from held-out records, once its weights are final.

Each step reads its target from the manifest, and returns the model with what meets that target. Every
command that changes a model's answers runs `STEPS`, so a new kind of threshold is one target and one step.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from branchwise.artifacts.ref import VersionRef
from branchwise.contract.records import Record, SourcedRecords
from branchwise.decision.guard import Guard
from branchwise.errors import InputError
from branchwise.formats.manifest import Calibration
from branchwise.formats.takeover import TrafficCase
from branchwise.lifecycle import held_out, promises, takeover
from branchwise.lifecycle.predictor import LocalPredictor, find_escalated
from branchwise.lifecycle.records import pooled
from branchwise.lifecycle.words import calibrate_tiers
from branchwise.loading.resolve import ResolvedModel
from branchwise.loading.topics import learn_topics
from branchwise.quality import calibration, truth
from branchwise.quality.predictions import Prediction, attribute
from branchwise.quality.question_fit import MAX_TEMPERATURE, MIN_TEMPERATURE

FEW_QUESTIONS = 100
_AT_A_BOUND = {
    MIN_TEMPERATURE: "these records show too few mistakes to tell how sure the model should "
    "be. Calibrate on more, or on harder ones.",
    MAX_TEMPERATURE: "on these records the model's confidence says little about whether it "
    "is right. Check their labels, or train it on more like them.",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitData:
    """What the steps learn from."""

    predictions: list[Prediction]
    """The model's own answers to calibration records, with none escalated."""
    predictor: LocalPredictor = field(default_factory=LocalPredictor)
    trained: Iterable[Record] = ()
    """Training records in a random order. They are read only if the topics are still to be learned."""
    spare: Sequence[Prediction] = ()
    """Answers to other held-out records, which set the topics' limit if there are no calibration records."""
    promised: SourcedRecords = ()
    """Records that choose nothing but the promises' thresholds. See `held_out.set_aside`."""
    inherited: Calibration | None = None
    """Its parent's, where training has left the other questions' logits as they were."""
    traffic: Sequence[TrafficCase] = ()
    """What sets a student's thresholds."""


Step = Callable[[ResolvedModel, FitData], ResolvedModel]


def fit_temperatures(model: ResolvedModel, data: FitData) -> ResolvedModel:
    if data.predictions:
        manifest = model.manifest
        attribute(data.predictions, manifest)
        if manifest.words:
            model = calibrate_tiers(model, data.predictions)
        else:
            spec, earlier = manifest.spec, manifest.calibration or data.inherited
            fitted = calibration.fit(data.predictions, spec.questions or (), earlier, spec.find_probe)
            model = model.with_manifest(calibration=fitted)
        attribute(data.predictions, model.manifest)  # a bias may change an answer
    elif not model.manifest.calibration:  # from cross-validation, in training
        raise InputError("No training record has a label to calibrate on. Raise splits.calibration.")
    return model


def fit_guard(model: ResolvedModel, data: FitData) -> ResolvedModel:
    """Makes the records' scripts, wording and lengths familiar to the guard."""
    records = list({id(prediction.record): prediction.record for prediction in data.predictions}.values())
    return model.with_guard(model.guard.widened(records) if model.guard else Guard.fit(records, []))


def fit_topics(model: ResolvedModel, data: FitData) -> ResolvedModel:
    """Sets the limit that flags `topics.share` of the states. With none yet, it first learns the topics."""
    if not (model.manifest.topics and model.guard):
        return model
    held_out = data.predictions or data.spare
    is_partial = calibration.is_partial(held_out, model.manifest.temperatures)
    guard = learn_topics(
        model.guard, data.trained, held_out, lambda: data.predictor.state_encoder(model), is_partial
    )
    return model if guard is model.guard else model.with_guard(guard)


def fit_escalation(model: ResolvedModel, data: FitData) -> ResolvedModel:
    """Sets the threshold that meets `escalation.share` or `escalation.accuracy`."""
    escalation = model.manifest.escalation
    if not escalation or model.manifest.takeover:
        return model
    if escalation.fingerprint is None and (unpinned := model.larger()):
        escalation = escalation.model_copy(update={"fingerprint": unpinned.fingerprint})
        model = model.with_manifest(escalation=escalation)
    temperatures = model.manifest.temperatures
    predictions = truth.select_judged(data.predictions)
    # Those that are escalated whatever the threshold come first, and then the least sure.
    tops = [
        -1.0 if is_forced else math.exp(prediction.log_probabilities(temperatures).max())
        for prediction, is_forced in zip(predictions, find_escalated(model, predictions, 0), strict=True)
    ]
    ranked = [predictions[row] for row in np.argsort(tops, kind="stable")]
    tops.sort()
    forced = tops.count(-1.0)
    if escalation.accuracy is None:
        count = max(forced, math.floor((escalation.share or 0) * len(ranked) + 1e-9))
        below = 0.0
        if count > forced:
            below = (tops[count - 1] + tops[count]) / 2 if count < len(tops) else 1.0
    else:
        records = data.promised
        if any(policy.promises for policy in model.manifest.policies):
            records = [pair for pair in records if held_out.is_for_escalation(pair[1])]
        model = held_out.forget_escalation(model)
        target = escalation.promise or promises.target_accuracy(escalation.accuracy)
        promise, below = promises.fit_pair(model, target, records, data.predictor)
        model = held_out.note_fitted(model, "escalation", records)
        escalation = escalation.model_copy(update={"promise": promise})
        count = sum(top < below for top in tops)
    larger = data.predictor.by_the_larger(model, ranked[:count])
    logger.info(
        "Questions are escalated under a top probability of %.3f: %.1f%% of those in calibration.",
        below,
        100 * count / len(ranked),
    )
    # Live traffic is compared with these, and there the pair answers.
    profiles = calibration.profile_answers([*larger[:count], *ranked[count:]], temperatures)
    return model.with_manifest(
        escalation=escalation.model_copy(update={"below": below}),
        calibration=temperatures.model_copy(update={"profiles": profiles}),
    )


def fit_promises(model: ResolvedModel, data: FitData) -> ResolvedModel:
    """Sets the thresholds that hold each question's promises, for the actions that callers then get."""
    if any(policy.promises for policy in model.manifest.policies):
        records = data.promised
        if isinstance(model.ref, VersionRef) and not any(held_out.find_unused(model, records)):
            records = pooled(held_out.read_own_records(model), records)
        model = promises.fit_questions(model, records, data.predictor.predict(model, records))
    return model


def fit_takeover(model: ResolvedModel, data: FitData) -> ResolvedModel:
    """Sets the lead from which a student answers each question in its teacher's place."""
    return takeover.fit_questions(model, data.traffic, data.predictor) if model.manifest.takeover else model


# Each step may depend on those before it.
STEPS: tuple[Step, ...] = (
    fit_temperatures,
    fit_guard,
    fit_topics,
    fit_escalation,
    fit_promises,
    fit_takeover,
)


def fit(model: ResolvedModel, data: FitData, skip: Collection[Step] = ()) -> ResolvedModel:
    """Returns the fitted model, and stores nothing. `skip` names the steps whose results still hold."""
    for step in STEPS:
        if step not in skip:
            model = step(model, data)
    return model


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
