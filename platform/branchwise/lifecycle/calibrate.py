"""Changing what a model stores beside its weights: its temperatures, profile, costs and escalation.

A folder on disk is updated in place. A registered version gets a successor, and anything else a new folder.
"""

import logging
import math
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from pydantic import Field

from branchwise.artifacts.ref import VersionRef
from branchwise.contract.costs import Costs
from branchwise.contract.records import Record, SourcedRecords
from branchwise.errors import InputError
from branchwise.formats.manifest import Calibration
from branchwise.formats.yaml import Versioned, read_settings, yaml_format
from branchwise.lifecycle.escalate import escalation_to, with_cut
from branchwise.lifecycle.evaluate import evaluation_of
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import (
    Data,
    MappedRows,
    load_records,
    trained_on,
    unseen,
    validation_records,
    whole_dataset,
)
from branchwise.lifecycle.resolve import ResolvedModel, fetch_model
from branchwise.lifecycle.results import CostsResult, CostSweep, Evaluation, ModelResult
from branchwise.lifecycle.revisions import register_successor, store
from branchwise.lifecycle.topics import MOST_RECORDS, held_out_vectors, known_vectors
from branchwise.quality import calibration, thresholds, topics, truth
from branchwise.quality.guard import Guard
from branchwise.quality.predictions import Prediction

FEW_QUESTIONS = 100
_AT_A_BOUND = {
    calibration.LOWEST_TEMPERATURE: "these records show too few mistakes to tell how sure the model should "
    "be. Calibrate on more, or on harder ones.",
    calibration.HIGHEST_TEMPERATURE: "on these records the model's confidence says little about whether it "
    "is right. Check their labels, or train it on more like them.",
}

logger = logging.getLogger(__name__)


class CostsFile(Versioned):
    """The YAML file that `branchwise thresholds` reads."""

    stored_as = yaml_format("the file of costs")

    costs: dict[str, Costs | None] = Field(min_length=1)
    """The costs of each question, by its id in the records. `null` removes a question's costs."""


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


def _held_out(model: ResolvedModel, data: Data) -> SourcedRecords:
    records = load_records(data, "calibration")
    repeats = trained_on(model, records)
    if isinstance(data, MappedRows) and 0 < len(repeats) < len(records):
        logger.info(
            "The model trained on %d of these %d rows, which are left out.", len(repeats), len(records)
        )
        return unseen(records, model.states_known_to_either())
    if repeats:
        raise InputError(
            f"The model or an ancestor trained on {len(repeats):,} of these {len(records):,} states (first: "
            f"{repeats[0]}), so it is overconfident on them. Use held-out records."
        )
    return records


def _stored_records(model: ResolvedModel) -> SourcedRecords:
    records: SourcedRecords = []
    if isinstance(model.ref, VersionRef):
        from branchwise.registry.versions import Registry

        records = validation_records(Registry(), model.uri)
    if not records:
        raise InputError(f"{model.uri} holds no validation records. Give DATA.")
    return records


def calibrated(model: ResolvedModel, predictions: list[Prediction]) -> ResolvedModel:
    """Returns the model with temperatures fitted to those predictions. Nothing is stored."""
    return model.with_manifest(calibration=calibration.fit(predictions))


def calibrate(name: str, data: Data) -> Evaluation:
    """Fits temperatures on held-out records, and stores them. The result names where they are."""
    model = fetch_model(name)
    records = _held_out(model, data)
    predictor = LocalPredictor()
    predictions = predictor.predict_alone(model, records)
    plain = [record for _, record in records]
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
    return list(dataset.sample("train", MOST_RECORDS)) if dataset else []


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
    records = _held_out(model, data)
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


def _judged_apart(predictions: list[Prediction]) -> list[Prediction]:
    """Returns each question's real labels or, if these are too few, its teacher's answers."""
    by_id = defaultdict(list)
    for prediction in predictions:
        by_id[prediction.question_id].append(prediction)
    chosen = {id(each) for own in by_id.values() for each in truth.to_judge_on(own)}
    return [prediction for prediction in predictions if id(prediction) in chosen]


def set_costs(
    name: str,
    data: Data | None,
    costs: Path | None,
    is_dry_run: bool = False,
    error_rate: float | None = None,
) -> CostsResult:
    """Stores the costs in a file. `error_rate` gives costs to each question that the file does not name."""
    given_costs = read_settings(CostsFile, costs).costs if costs else {}
    model = fetch_model(name)
    if not model.manifest.calibration:
        raise InputError(
            f"{model.uri} is not calibrated, so its costs would mislead. Run `branchwise calibrate`."
        )
    records = _stored_records(model) if data is None else _held_out(model, data)
    plain = [record for _, record in records]
    policies = thresholds.bind(given_costs, plain, model.manifest.policies)
    predictions = _judged_apart(LocalPredictor().predict(model, records))
    result = CostsResult(model=model.uri, costs=[])
    if teachers := truth.teachers_in(predictions):
        result.agreement_with = teachers
        logger.warning("Warning: for lack of real labels, an error here is a disagreement with the teacher.")
    if error_rate is not None:
        others = [prediction for prediction in predictions if prediction.question_id not in given_costs]
        chosen = thresholds.thresholds_for(error_rate, others, model.manifest.temperatures)
        if not (chosen or given_costs):
            raise InputError("These records have no question that can be given a threshold.")
        policies = thresholds.bind(
            {threshold.question: threshold.costs for threshold in chosen}, plain, policies
        )
        result.thresholds = [asdict(threshold) for threshold in chosen]
    priced = model.with_manifest(policies=policies)
    result.costs = [CostSweep(**sweep) for sweep in thresholds.sweep(predictions, priced.manifest)]
    if not is_dry_run:
        result.model = store(priced, "with costs", model.guard, {})
    return result
