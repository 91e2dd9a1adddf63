"""Giving a model what its mistakes cost, from a file or from an error rate."""

import logging
from dataclasses import asdict
from pathlib import Path

from pydantic import Field

from branchwise.contract.costs import Costs
from branchwise.errors import InputError
from branchwise.formats.yaml import Versioned, read_settings, yaml_format
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import Data, calibration_records, gate_records
from branchwise.lifecycle.results.evaluation import CostsResult
from branchwise.lifecycle.revisions import read_metrics, store
from branchwise.loading.resolve import fetch_model
from branchwise.quality import thresholds, truth
from branchwise.quality.predictions import Prediction, group_by

logger = logging.getLogger(__name__)


class CostsFile(Versioned):
    """The YAML file that `branchwise thresholds` reads."""

    stored_as = yaml_format("the file of costs")

    costs: dict[str, Costs | None] = Field(min_length=1)
    """The costs of each question, by its id in the records. `null` removes a question's costs."""


def _judged_apart(predictions: list[Prediction]) -> list[Prediction]:
    """Returns each question's real labels or, if these are too few, its teacher's answers."""
    by_id = group_by(predictions, lambda prediction: prediction.question_id)
    chosen = {id(prediction) for group in by_id for prediction in truth.select_judged(group)}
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
    records = gate_records(model) if data is None else calibration_records(model, data)
    if not records:
        raise InputError(f"{model.uri} holds no validation records. Give DATA.")
    plain = [record for _, record in records]
    policies = thresholds.bind(given_costs, plain, model.manifest.policies)
    predictions = _judged_apart(LocalPredictor().predict(model, records))
    result = CostsResult(model=model.uri, costs=[])
    if teachers := truth.list_teachers(predictions):
        result.agreement_with = teachers
        logger.warning("Warning: for lack of real labels, an error here is a disagreement with the teacher.")
    if error_rate is not None:
        others = [prediction for prediction in predictions if prediction.question_id not in given_costs]
        chosen = thresholds.choose_thresholds(error_rate, others, model.manifest.temperatures)
        if not (chosen or given_costs):
            raise InputError("These records have no question that can be given a threshold.")
        policies = thresholds.bind(
            {threshold.question: threshold.costs for threshold in chosen}, plain, policies
        )
        result.thresholds = [asdict(threshold) for threshold in chosen]
    priced = model.with_manifest(policies=policies)
    result.costs = thresholds.sweep(predictions, priced.manifest)
    if not is_dry_run:
        result.model = store(priced, "with costs", read_metrics(model))
    return result
