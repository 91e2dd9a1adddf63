"""Measuring a model on labelled records, checking its mechanism, and reporting on both."""

import json
import logging
from datetime import UTC, datetime

from branchwise.artifacts.ref import VersionRef
from branchwise.contract.records import SourcedRecords
from branchwise.lifecycle import report
from branchwise.lifecycle.judge import Champion, champion_of, judge
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.predictor import LocalPredictor, Predictor
from branchwise.lifecycle.records import Data, load_records, trained_on
from branchwise.lifecycle.resolve import ResolvedModel
from branchwise.lifecycle.results import CheckResult, CostSweep, Evaluation
from branchwise.quality import letters, metrics, thresholds
from branchwise.quality.predictions import Prediction
from branchwise.storage.location import Location

logger = logging.getLogger(__name__)


def evaluation_of(
    model: ResolvedModel, predictions: list[Prediction], error_rate: float = metrics.DEFAULT_ERROR_RATE
) -> Evaluation:
    calibration = model.manifest.temperatures
    evaluation = Evaluation(
        model=model.uri,
        temperature=calibration.temperature,
        finer_temperatures=calibration.finer,
        costs=[CostSweep(**sweep) for sweep in thresholds.sweep(predictions, model.manifest)],
        **metrics.measure(predictions, calibration, error_rate),
    )
    if guard := model.guard:
        states = {id(prediction.record): prediction.record.state for prediction in predictions}.values()
        evaluation.flagged = sum(bool(guard.warnings(state)) for state in states) / len(states)
    return evaluation


def with_baseline(
    model: ResolvedModel,
    predictions: list[Prediction],
    predictor: Predictor,
    error_rate: float = metrics.DEFAULT_ERROR_RATE,
    letter_questions: int = letters.DEFAULT_QUESTIONS,
) -> Evaluation:
    """Returns the evaluation, with the untrained backbone's accuracy on a sample of the same questions."""
    predictor.ask_by_letter(model, predictions, letter_questions)
    return evaluation_of(model, predictions, error_rate)


def evaluate(
    model: ResolvedModel,
    records: SourcedRecords,
    predictor: Predictor,
    folder: Location | None = None,
    error_rate: float = metrics.DEFAULT_ERROR_RATE,
    letter_questions: int = letters.DEFAULT_QUESTIONS,
) -> Evaluation:
    """Measures the model. Given a folder, it also judges by the default policy and writes a report there."""
    repeats = trained_on(model, records)
    if repeats:
        logger.warning("Warning: the model trained on %d of these %d states.", len(repeats), len(records))
    if folder:
        folder.check_is_writable()
    rival = _rival_of(model) if folder else None
    predictions = predictor.predict(model, records)
    judgement = judge(model, records, load_policy(), rival, predictor, predictions) if folder else None
    evaluation = with_baseline(model, predictions, predictor, error_rate, letter_questions)
    evaluation.trained_on = len(repeats)
    if folder and judgement:
        judged_on = "the given records, under the default policy"
        page = report.render(judgement, predictions, "the given records", judged_on, evaluation)
        evaluation.checks = judgement.checks
        evaluation.report = str(folder / "report.html")
        (folder / "report.html").write_bytes(page.encode())
        (folder / "metrics.json").write_bytes(f"{json.dumps(evaluation.dump(), indent=2)}\n".encode())
        _attach_to_its_run(model, page)
    return evaluation


def check(model: ResolvedModel, data: Data | None, effort: int = 1) -> CheckResult:
    """Runs the checks on those records, or on built-in questions."""
    records = load_records(data, "validation") if data else []
    return CheckResult(model=model.uri, checks=LocalPredictor().checks(model, records, effort))


def _rival_of(model: ResolvedModel) -> Champion | None:
    """Returns the champion of a registered version's model, unless it is the champion itself."""
    if not isinstance(model.ref, VersionRef):
        return None
    from branchwise.registry.versions import Registry

    champion = champion_of(Registry(), model.manifest.name, with_records=False)
    return champion if champion and champion.uri != model.uri else None


def _attach_to_its_run(model: ResolvedModel, page: str) -> None:
    if isinstance(model.ref, VersionRef):
        from branchwise.registry.versions import Registry

        registry = Registry()
        run = registry.run_of(registry.resolve(model.ref))
        run.log_text(page, f"evaluate-{datetime.now(UTC):%Y%m%d-%H%M%S}.html")
