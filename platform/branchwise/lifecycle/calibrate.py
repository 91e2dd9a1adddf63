"""`branchwise calibrate`: the whole fitting sequence, on records that the user gives."""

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


def calibrate(name: str, data: Data) -> Evaluation:
    """Fits the model on held-out records, and stores it. The result names where it is."""
    model = fetch_model(name)
    records = calibration_records(model, data)
    model, fitted_on, promised = set_aside(model, records, "calibration")
    predictor = LocalPredictor()
    predictions = predictor.predict_alone(model, fitted_on)
    dataset = whole_dataset(data)
    trained = dataset.sample("train", MAX_RECORDS) if dataset else ()
    model = model.with_manifest(calibration=model.manifest.temperatures)  # unasked questions stay as they are
    model = fit(model, FitData(predictions, predictor, trained, promised=promised))
    warn_of_unproven(model.manifest)
    warn_if_doubtful(model.manifest.temperatures)
    # Without the guard, which now knows these very states and would flag none.
    evaluation = build_evaluation(model.with_manifest(profile=None), predictor.escalated(model, predictions))
    # Of the parent's figures, only accuracy and the counts outlive a new temperature.
    lasting = (".accuracy", ".agreement", "questions")
    kept = {key: value for key, value in read_metrics(model).items() if key.endswith(lasting)}
    evaluation.model = store(model, "calibrated", kept | evaluation.headline("calibration"), records)
    return evaluation
