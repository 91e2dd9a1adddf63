"""Measuring a model on labelled records, checking its mechanism, and reporting on both."""

import json
import logging
import math
from datetime import UTC, datetime
from statistics import fmean

from branchwise.artifacts.ref import VersionRef
from branchwise.contract.json import as_text
from branchwise.contract.records import SourcedRecords
from branchwise.decision.explain import MAX_EXPLAINED_CHARACTERS
from branchwise.decision.guard import Guard
from branchwise.lifecycle.bag_of_words import ask_bag_of_words
from branchwise.lifecycle.judge import Champion, find_champion, judge
from branchwise.lifecycle.menus import find_later_menus, restore_menus, use_own_menus
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.predictor import LocalPredictor, Predictor
from branchwise.lifecycle.records import Data, load_records, unseen
from branchwise.lifecycle.report.page import Report, list_confident_errors
from branchwise.lifecycle.results.evaluation import (
    CheckResult,
    Escalations,
    Evaluation,
    OutOfScope,
    QuestionMetrics,
    TeacherAgreement,
)
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality import letters, metrics, thresholds, truth
from branchwise.quality.baselines import compare_baselines, measure_gap
from branchwise.quality.calibration import list_temperatures
from branchwise.quality.detection import measure_detection
from branchwise.quality.handling import Handled, find_actions, handled_by_costs
from branchwise.quality.predictions import Prediction, check_states, one_for_each_state
from branchwise.quality.topics import is_out_of_scope
from branchwise.storage.location import Location

MAX_EXPLAINED_ERRORS = 10
# So that explaining takes about as long as the answers did, at most.
PREDICTIONS_AN_EXPLANATION = 20

logger = logging.getLogger(__name__)


def build_evaluation(
    model: ResolvedModel, predictions: list[Prediction], error_rate: float = metrics.DEFAULT_ERROR_RATE
) -> Evaluation:
    calibration = model.manifest.temperatures
    real, taught = truth.real_and_taught(predictions)
    every_state = one_for_each_state(predictions)
    predictions = real or taught
    evaluation = Evaluation(
        model=model.uri,
        temperature=calibration.temperature,
        finer_temperatures=list_temperatures(calibration),
        costs=thresholds.sweep(predictions, model.manifest),
        by_question=_by_question(model, predictions, error_rate),
        **metrics.measure(predictions, calibration, error_rate),
    )
    if gap := measure_gap(predictions, [each.words_is_right for each in predictions]):
        evaluation.bag_of_words = gap
    if promises := model.manifest.promises:
        evaluation.promises = [f"{name}: {promise.describe()}" for name, promise in promises]
    teachers = truth.list_teachers(taught)
    if real and taught:
        agreement = truth.share_right(taught)
        evaluation.taught = TeacherAgreement(teachers=teachers, questions=len(taught), agreement=agreement)
    elif taught:
        evaluation.agreement_with = teachers
    if any(prediction.is_cross_validated for prediction in predictions):
        evaluation.cross_validated = True
    elif guard := model.guard:  # it knows the training records, and would flag none of them
        whole = {id(prediction.record): prediction for prediction in every_state}.values()
        evaluation.flagged = fmean(map(bool, check_states(guard, list(whole))))
        if out_of_scope := _out_of_scope(guard, predictions):
            evaluation.out_of_scope = out_of_scope
    if escalation := model.manifest.escalation:
        evaluation.escalated = Escalations(
            to=escalation.to,
            below=escalation.below,
            share=fmean(prediction.is_escalated for prediction in predictions),
            accuracy=fmean(prediction.is_right_alone for prediction in predictions),
        )
    return evaluation


def _by_question(
    model: ResolvedModel, predictions: list[Prediction], error_rate: float
) -> dict[str, QuestionMetrics]:
    table = metrics.tabulate(predictions, model.manifest.temperatures)
    figures = {}
    for name, rows in metrics.rows_by_question(predictions).items():
        asked = [predictions[row] for row in rows]
        by_costs = handled_by_costs(asked, model.tier, model.questions)
        # A fixed threshold, since the best one for these very records would flatter the model.
        handled = by_costs or Handled.from_threshold(table[rows], metrics.CONFIDENT)
        gaps = compare_baselines(asked, table[rows])
        figures[name] = QuestionMetrics(
            **metrics.summarise(table[rows], error_rate).model_dump(exclude_unset=True),
            threshold=None if by_costs else metrics.CONFIDENT,
            handled=handled.acted_on,
            handled_wrongly=handled.wrong,
            highest_error_rate=handled.highest_error_rate,
            detection=measure_detection(asked, find_actions(asked, model.tier, model.questions)),
            baselines=gaps,
            **{key: gaps[key].accuracy for key in ("frozen_encoder", "bag_of_words") if key in gaps},
        )
    return figures


def _out_of_scope(guard: Guard, predictions: list[Prediction]) -> OutOfScope | None:
    options = guard.profile.topics.out_of_scope if guard.profile.topics else []
    if not any(is_out_of_scope(prediction.record, options) for prediction in predictions):
        return None
    called_so = {prediction.state_key for prediction in predictions if prediction.answer_name in options}
    caught, handled, false_alarms = [], [], []
    states = one_for_each_state(predictions)
    for prediction, warnings in zip(states, check_states(guard, states), strict=True):
        kinds = [warning.type for warning in warnings]
        if is_out_of_scope(prediction.record, options):
            caught.append("off_topic" in kinds)
            handled.append(bool(kinds) or prediction.state_key in called_so)
        else:
            false_alarms.append("off_topic" in kinds)
    return OutOfScope(
        states=len(caught),
        caught=fmean(caught),
        caught_or_answered=fmean(handled),
        false_alarms=fmean(false_alarms) if false_alarms else None,
    )


def _explain_worst_errors(model: ResolvedModel, predictions: list[Prediction], predictor: Predictor) -> None:
    errors = list_confident_errors(predictions, metrics.tabulate(predictions, model.manifest.temperatures))
    own = [error.prediction for error in errors if not error.prediction.is_escalated]
    short = [error for error in own if len(as_text(error.state)) <= MAX_EXPLAINED_CHARACTERS]
    if worst := short[: min(MAX_EXPLAINED_ERRORS, math.ceil(len(predictions) / PREDICTIONS_AN_EXPLANATION))]:
        for prediction, spans in zip(worst, predictor.explain(model, worst), strict=True):
            prediction.spans = spans


def with_baseline(
    model: ResolvedModel,
    predictions: list[Prediction],
    predictor: Predictor,
    error_rate: float = metrics.DEFAULT_ERROR_RATE,
    letter_questions: int = letters.DEFAULT_QUESTIONS,
    is_for_a_report: bool = True,
) -> Evaluation:
    """Returns the evaluation with the speed, the untrained backbone and what else a report needs."""
    if is_for_a_report:
        ask_bag_of_words(model, predictions)
        _explain_worst_errors(model, truth.select_judged(predictions, 1), predictor)
    predictor.ask_by_letter(model, truth.select_judged(predictions, 1), letter_questions)
    evaluation = build_evaluation(model, predictions, error_rate)
    if speed := predictor.get_speed(model):
        evaluation.speed = speed
    return evaluation


def evaluate(
    model: ResolvedModel,
    records: SourcedRecords,
    predictor: Predictor,
    folder: Location | None = None,
    error_rate: float = metrics.DEFAULT_ERROR_RATE,
    letter_questions: int = letters.DEFAULT_QUESTIONS,
) -> Evaluation:
    """Measures the model. Given a folder, it also judges by the default policy and writes a report there."""
    repeats = len(records) - len(unseen(records, model.states_known_to_either()))
    if repeats:
        logger.warning("Warning: the model trained on %d of these %d states.", repeats, len(records))
    if folder:
        folder.check_is_writable()
    rival = _find_rival(model) if folder else None
    later = find_later_menus(model, records)
    own = predictor.escalated(model, predictor.predict_as_served(model, use_own_menus(model, records, later)))
    predictions = restore_menus(model, own, records, later)
    answered = None if repeats else predictions
    judgement = judge(model, records, load_policy(), rival, predictor, answered) if folder else None
    evaluation = with_baseline(model, predictions, predictor, error_rate, letter_questions, bool(folder))
    evaluation.trained_on = repeats
    if folder and judgement:
        judged_on = "the given records, under the default policy"
        page = Report.build(judgement, predictions, "the given records", judged_on, evaluation).html()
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


def _find_rival(model: ResolvedModel) -> Champion | None:
    """Returns the champion of a registered version's model, unless it is the champion itself."""
    if not isinstance(model.ref, VersionRef):
        return None
    from branchwise.registry.versions import Registry

    champion = find_champion(Registry(), model.manifest.name, with_records=False)
    return champion if champion and champion.uri != model.uri else None


def _attach_to_its_run(model: ResolvedModel, page: str) -> None:
    if isinstance(model.ref, VersionRef):
        from branchwise.registry.versions import Registry

        registry = Registry()
        run = registry.get_run(registry.resolve(model.ref))
        run.log_text(page, f"evaluate-{datetime.now(UTC):%Y%m%d-%H%M%S}.html")
