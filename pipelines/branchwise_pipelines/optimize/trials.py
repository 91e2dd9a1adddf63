"""Measuring one candidate: its speed on this machine, and its answers beside the parent's."""

import gc
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, compress
from statistics import fmean

from branchwise.artifacts.backbones import load_config
from branchwise.contract.records import SourcedRecords
from branchwise.decision.decide import read_words
from branchwise.lifecycle.fit import FitData, fit_temperatures
from branchwise.lifecycle.predictor import LocalPredictor, predict_records, score_records
from branchwise.lifecycle.results.comparison import Trial
from branchwise.lifecycle.words import let_words_answer
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import Engine
from branchwise.quality import truth
from branchwise.quality.metrics import bootstrap_mean, summarise, tabulate
from branchwise.quality.predictions import Prediction, attribute, group_by
from branchwise_pipelines.optimize.roles import MIN_QUESTIONS, RecordRoles

# Timing lasts this long, and repeats at least this often. Other work only adds time, so the best counts.
TIMING_SECONDS = 2.0
MIN_TIMINGS = 3
TIMED_RECORDS = 128
TIMED_STATES = 1024
MAX_ECE_RISE = 0.003
# By chance alone, two calibration errors on n questions differ by about this over the root of n.
ECE_NOISE = 0.15

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model at one depth and one precision, calibrated there, with what it did on the held-out records."""

    model: ResolvedModel
    predictions: list[Prediction]
    trial: Trial
    fit_data: FitData
    fitted_on: SourcedRecords
    going_on: SourcedRecords
    """The held-out records that reach its backbone, as it reads them."""


def count_layers(model: ResolvedModel) -> int:
    return load_config(model.manifest.spec, model.tuned_backbone()).num_hidden_layers


def _time(work: Callable[[], object], prepare: Callable[[], object], seconds: float) -> float:
    timings: list[float] = []
    while len(timings) < MIN_TIMINGS or sum(timings) < seconds:
        prepare()
        started = time.perf_counter()
        work()
        timings.append(time.perf_counter() - started)
    return min(timings)


def records_a_second(engine: Engine, records: SourcedRecords) -> float:
    sample = records[:TIMED_RECORDS]

    def prepare() -> None:
        engine.clear_cache()
        # The questions are cached in use, so one record outside the sample brings them in.
        list(score_records(engine, records[len(sample) :][:1]))

    return len(sample) / _time(lambda: list(score_records(engine, sample)), prepare, TIMING_SECONDS)


def time_words(model: ResolvedModel, roles: RecordRoles) -> float:
    """Returns the seconds that its words take for a record, if it has any."""
    if not model.words:
        return 0.0
    states = [model.read_state(record.state) for _, record in roles.held_out[:TIMED_STATES]]
    return _time(lambda: read_words(model.tier, model.questions.own, states), lambda: None, 0) / len(states)


def _warm_engine(model: ResolvedModel) -> Engine:
    gc.collect()  # the last candidate's
    engine = model.engine()
    engine.warm_up()
    return engine


def time_candidate(candidate: Candidate, roles: RecordRoles, engine: Engine | None = None) -> None:
    """Notes its speed, if that is better than in an earlier timing."""
    seconds = time_words(candidate.model, roles)
    if records := candidate.going_on:
        speed = records_a_second(engine or _warm_engine(candidate.model), records)
        seconds += (1 - candidate.trial.words_alone) / speed
    candidate.trial.records_a_second = max(candidate.trial.records_a_second, 1 / seconds)


def note_speed(candidate: Candidate, parent: Candidate) -> None:
    trial = candidate.trial
    trial.speed_up = trial.records_a_second / parent.trial.records_a_second
    form = f"{trial.layers} layers in {trial.precision}" + " behind words" * bool(trial.words)
    logger.info("%s: %.2fx, accuracy %.4f", form, trial.speed_up, trial.accuracy)


def measure(
    model: ResolvedModel, roles: RecordRoles, parent: Candidate | None = None, is_distilled: bool = False
) -> Candidate:
    """Runs the model at its manifest's precision. With no `parent`, it is the parent."""
    engine = _warm_engine(model)
    predictions = []
    folded = roles.folded if not parent or count_layers(model) == parent.trial.layers else ()
    if roles.is_cross_validated:
        folded = roles.held_out
    else:
        predictions = let_words_answer(model, list(chain(*predict_records(engine, roles.held_out))))
    if folded:
        predictions += LocalPredictor().predict_alone(model, folded)
    candidate = assess(model, predictions, roles, parent, is_distilled)
    time_candidate(candidate, roles, engine)
    note_speed(candidate, parent or candidate)
    return candidate


def _is_settled(predictions: list[Prediction]) -> bool:
    return all(each.is_by_words and each.is_vouched for each in predictions)


def assess(
    model: ResolvedModel,
    predictions: list[Prediction],
    roles: RecordRoles,
    parent: Candidate | None,
    is_distilled: bool,
) -> Candidate:
    """Calibrates the model, and compares its answers with the parent's. The held-out records' are first."""
    by_record = group_by(predictions, lambda prediction: id(prediction.record))
    records = [*roles.held_out, *roles.folded][: len(by_record)]
    fitted_on = roles.calibration
    if truth.count_questions(folded := records[len(roles.held_out) :]) >= MIN_QUESTIONS:
        fitted_on = [*(() if fitted_on is roles.held_out else fitted_on), *folded]  # the gate keeps its own
    ids = {id(record) for _, record in fitted_on}
    data = FitData(list(chain(*compress(by_record, (id(record) in ids for _, record in records)))))
    fitted = fit_temperatures(model, data)
    layers = count_layers(model)
    is_as_deep = not parent or layers == parent.trial.layers
    if model.manifest.calibration and is_as_deep and not roles.covers_the_model:
        # Questions share their temperatures, so those that are not asked would lose theirs.
        fitted = fitted.with_manifest(calibration=model.manifest.calibration)
    attribute(predictions, fitted.manifest)

    table = tabulate(predictions, fitted.manifest.temperatures)
    reference = (
        tabulate(parent.predictions[: len(predictions)], parent.model.manifest.temperatures)
        if parent
        else table
    )
    points_lost = 100 * (reference["accuracy"] - table["accuracy"])
    going_on = [(rows[0].place, rows[0].record) for rows in by_record if not _is_settled(rows)]
    by_question = group_by(predictions, lambda prediction: prediction.question_id) if model.words else []
    trial = Trial(
        layers=layers,
        precision=model.compute("auto").precision,
        is_recovered=is_distilled,
        words={rows[0].question_id: fmean(row.is_by_words for row in rows) for rows in by_question},
        words_alone=1 - len(going_on) / len(by_record),
        records_a_second=0,
        speed_up=0,
        loss=round(float(points_lost.mean()), 9),
        loss_interval=bootstrap_mean(points_lost, table["group"]),
        **summarise(table).model_dump(include={"accuracy", "nll", "ece"}),
    )
    allowed = max(MAX_ECE_RISE, ECE_NOISE / math.sqrt(len(predictions)))
    if parent:
        # Its bins make the error jump, but it cannot truly rise by more than the answers have moved.
        moved = abs((table["top"] - table["accuracy"]) - (reference["top"] - reference["accuracy"])).mean()
        trial.is_worse_calibrated = bool(min(moved, trial.ece - summarise(reference).ece) > allowed)
        if len(predictions) < len(parent.predictions):  # fewer layers are judged on fewer records
            trial.accuracy = parent.trial.accuracy - trial.loss / 100
    return Candidate(fitted, predictions, trial, data, fitted_on, going_on)
