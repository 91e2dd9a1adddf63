"""Measuring one candidate: its speed on this machine, and its answers beside the parent's."""

import gc
import logging
import time
from dataclasses import dataclass
from itertools import chain, compress

from branchwise.artifacts.backbones import load_config
from branchwise.contract.records import SourcedRecords
from branchwise.lifecycle.fit import FitData, fit_temperatures
from branchwise.lifecycle.predictor import LocalPredictor, predict_records, score_records
from branchwise.lifecycle.results.comparison import Trial
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import Engine
from branchwise.quality.metrics import bootstrap_mean, summarise, tabulate
from branchwise.quality.predictions import Prediction
from branchwise_pipelines.optimize.roles import RecordRoles

# Timing goes on for about this long, and at least this often. Other work only ever adds, so the best counts.
TIMING_SECONDS = 2.0
MIN_TIMINGS = 3
TIMED_RECORDS = 128

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model at one depth and one precision, calibrated there, with what it did on the held-out records."""

    model: ResolvedModel
    predictions: list[Prediction]
    trial: Trial
    fit_data: FitData


def count_layers(model: ResolvedModel) -> int:
    return load_config(model.manifest.spec, model.tuned_backbone()).num_hidden_layers


def records_a_second(engine: Engine, records: SourcedRecords) -> float:
    sample = records[:TIMED_RECORDS]
    timings: list[float] = []
    while len(timings) < MIN_TIMINGS or sum(timings) < TIMING_SECONDS:
        engine.clear_cache()
        # The questions are cached in use, so one record outside the sample brings them in.
        list(score_records(engine, records[len(sample) :][:1]))
        started = time.perf_counter()
        list(score_records(engine, sample))
        timings.append(time.perf_counter() - started)
    return len(sample) / min(timings)


def _warm_engine(model: ResolvedModel) -> Engine:
    gc.collect()  # the last candidate's
    engine = model.engine()
    engine.warm_up()
    return engine


def time_again(candidate: Candidate, roles: RecordRoles) -> None:
    speed = records_a_second(_warm_engine(candidate.model), roles.held_out)
    candidate.trial.records_a_second = max(candidate.trial.records_a_second, speed)


def measure(
    model: ResolvedModel, roles: RecordRoles, parent: Candidate | None = None, is_distilled: bool = False
) -> Candidate:
    """Runs the model at its manifest's precision. With no `parent`, it is the parent."""
    engine = _warm_engine(model)
    by_record = list(predict_records(engine, roles.held_out))
    predictions = list(chain(*by_record))
    speed = records_a_second(engine, roles.held_out)
    fitted_on = {id(record) for _, record in roles.calibration}
    is_fitted_on = (id(record) in fitted_on for _, record in roles.held_out)
    data = FitData(list(chain(*compress(by_record, is_fitted_on))))
    if roles.is_cross_validated:
        predictions = LocalPredictor().predict_alone(model, roles.held_out)
        data = FitData(predictions)
    fitted = fit_temperatures(model, data)
    is_as_deep = not parent or count_layers(model) == parent.trial.layers
    if model.manifest.calibration and is_as_deep and not roles.covers_the_model:
        fitted = model  # questions share their temperatures, so those that are not asked would lose theirs

    table = tabulate(predictions, fitted.manifest.temperatures)
    reference = tabulate(parent.predictions, parent.model.manifest.temperatures) if parent else table
    points_lost = 100 * (reference["accuracy"] - table["accuracy"])
    trial = Trial(
        layers=count_layers(model),
        precision=engine.compute.precision,
        is_recovered=is_distilled,
        records_a_second=speed,
        speed_up=speed / parent.trial.records_a_second if parent else 1.0,
        loss=round(float(points_lost.mean()), 9),
        loss_interval=bootstrap_mean(points_lost, table["group"]),
        **summarise(table).model_dump(include={"accuracy", "nll", "ece"}),
    )
    logger.info(
        "%d layers in %s: %.2fx, accuracy %.4f", trial.layers, trial.precision, trial.speed_up, trial.accuracy
    )
    return Candidate(fitted, predictions, trial, data)
