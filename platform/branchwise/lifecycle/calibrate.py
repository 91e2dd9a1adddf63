"""`branchwise calibrate`: the whole fitting sequence, on records that the user gives."""

import logging

from branchwise.lifecycle.evaluate import build_evaluation
from branchwise.lifecycle.fit import FitData, fit, warn_if_doubtful
from branchwise.lifecycle.held_out import set_aside
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promises import warn_of_unproven
from branchwise.lifecycle.records import Data, calibration_records, whole_dataset
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.revisions import read_metrics, store
from branchwise.loading.resolve import fetch_model
from branchwise.loading.topics import MAX_RECORDS

logger = logging.getLogger(__name__)


def calibrate(name: str, data: Data) -> Evaluation:
    """Fits the model on held-out records, and stores it. The result names where it is."""
    model = fetch_model(name)
    records = calibration_records(model, data)
    model, fitted_on, promised = set_aside(model, records, "calibration")
    predictor = LocalPredictor()
    predictions = predictor.predict_alone(model, fitted_on)
    dataset = whole_dataset(data)
    trained = dataset.sample("train", MAX_RECORDS) if dataset else ()
    earlier = model.manifest.temperatures
    model = model.with_manifest(calibration=earlier)  # unasked questions stay as they are
    model = fit(model, FitData(predictions, predictor, trained, promised=promised))
    for fitted in model.manifest.temperatures.by_question:
        if fitted.slope is not None and fitted not in earlier.by_question:
            logger.info("The labels placed the levels of %r, so its answers may change.", fitted.asked.id)
    warn_of_unproven(model.manifest)
    warn_if_doubtful(model.manifest.temperatures)
    # Without the guard, which now knows these very states and would flag none.
    evaluation = build_evaluation(model.with_manifest(profile=None), predictor.escalated(model, predictions))
    # Of the parent's figures, only accuracy and the counts outlive a new temperature.
    lasting = (".accuracy", ".agreement", "questions")
    kept = {key: value for key, value in read_metrics(model).items() if key.endswith(lasting)}
    evaluation.model = store(model, "calibrated", kept | evaluation.headline("calibration"), records)
    return evaluation
