"""Changing what a model stores beside its weights: its temperatures, its profile and its costs.

A folder on disk is updated in place. A registered version gets a successor, and anything else a new folder.
"""

import logging
import math
from dataclasses import asdict
from pathlib import Path

from pydantic import Field

from branchwise.artifacts.ref import VersionRef
from branchwise.contract.costs import Costs
from branchwise.contract.records import SourcedRecords
from branchwise.errors import InputError
from branchwise.formats.manifest import Calibration
from branchwise.formats.yaml import Versioned, read_settings, yaml_format
from branchwise.lifecycle.evaluate import evaluation_of
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import (
    Data,
    MappedRows,
    load_records,
    trained_on,
    unseen,
    validation_records,
)
from branchwise.lifecycle.resolve import ResolvedModel, fetch_model
from branchwise.lifecycle.results import HEADLINE, CostsResult, CostSweep, Evaluation
from branchwise.lifecycle.revisions import store
from branchwise.quality import calibration, thresholds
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
        return unseen(records, model.trained_states())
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
    predictions = LocalPredictor().predict(model, records)
    fitted = calibrated(model, predictions)
    warn_if_doubtful(fitted.manifest.temperatures)
    plain = [record for _, record in records]
    guard = model.guard.widened(plain) if model.guard else Guard.fit(plain, [])
    # Without the guard, which now knows these very states and would flag none.
    evaluation = evaluation_of(fitted.with_manifest(profile=None), predictions)
    metrics = {f"calibration.{metric}": getattr(evaluation, metric) for metric in HEADLINE}
    evaluation.model = store(fitted.with_manifest(profile=guard.profile), guard, metrics, records)
    return evaluation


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
    predictions = LocalPredictor().predict(model, records)
    result = CostsResult(model=model.uri, costs=[])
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
        result.model = store(priced, model.guard, {})
    return result
