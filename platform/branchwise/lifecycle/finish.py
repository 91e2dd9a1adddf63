"""What follows a run's training: fitting the model, evaluating and judging it, and registering it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from branchwise.artifacts.dataset import Dataset
from branchwise.errors import InputError
from branchwise.formats.dataset import Split
from branchwise.formats.manifest import Calibration
from branchwise.formats.takeover import TrafficCase
from branchwise.lifecycle.baseline import frozen_baseline
from branchwise.lifecycle.encoded import KnownVectors
from branchwise.lifecycle.evaluate import build_evaluation, with_baseline
from branchwise.lifecycle.fit import STEPS, FitData, fit, fit_guard, fit_topics
from branchwise.lifecycle.held_out import set_aside
from branchwise.lifecycle.judge import Champion, judge
from branchwise.lifecycle.policy import Policy, load_policy
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import HELD_OUT, as_lines, cross_validated_records, held_out_records
from branchwise.lifecycle.report.page import Report
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.results.versions import Verdict
from branchwise.loading.resolve import ResolvedModel
from branchwise.loading.topics import MAX_RECORDS
from branchwise.quality import truth
from branchwise.quality.results import Checks
from branchwise.registry.runs import Run
from branchwise.registry.versions import REPORT, VALIDATION, Registry, Version

FOLDS_NAME = "the training split, cross-validated"
MAX_BASELINE_RECORDS = 200_000
TIMED_RECORDS = 32

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunEvaluation:
    """The fitted model, its held-out metrics, the verdict and its evidence."""

    model: ResolvedModel
    evaluations: dict[Split, Evaluation]
    checks: Checks
    verdict: Verdict
    report: Report
    validation_lines: str


def fit_and_judge(
    model: ResolvedModel,
    datasets: Sequence[Dataset],
    champion: Champion | None,
    baseline: str | None,
    vectors: KnownVectors | None = None,
    inherited: Calibration | None = None,
    policy: Policy | None = None,
    traffic: Sequence[TrafficCase] = (),
) -> RunEvaluation:
    """Stores nothing. `datasets` are the run's own, and then those that it replayed.

    `vectors` are the model's own, of the training states that need not be encoded again.
    `inherited` is the calibration that still holds for the questions that it did not train on.
    """
    dataset = datasets[0]
    teacher = model.manifest.escalation if model.manifest.takeover else None
    model = model.as_judged()
    if champion:
        champion = champion.fetched_here()
    predictor = LocalPredictor({model.uri: vectors or {}})
    seen = model.states_known_to_either()
    records = {split: held_out_records(dataset, split, seen) for split in HELD_OUT[:2]}
    # Rows of a table may have the same cells by chance, and the test split stays whole.
    records["test"] = held_out_records(dataset, "test", seen - dataset.find_coinciding_states())
    stand_ins = cross_validated_records(model, dataset)
    model, records["calibration"], promised = set_aside(
        model, records["calibration"], "calibration", takes_all=bool(stand_ins)
    )
    out_of_fold = predictor.predict_alone(model, stand_ins)
    predictions = dict.fromkeys(HELD_OUT, out_of_fold)
    for split in HELD_OUT:
        if records[split]:
            logger.info("Answering the %s %s records", f"{len(records[split]):,}", split)
            predictions[split] = predictor.predict_as_served(model, records[split])
    if not predictions["test"]:
        raise InputError("No training record has a label to cross-validate on. Give a source a `test` file.")
    if not records["test"]:
        predictor.predict_as_served(model, stand_ins[:TIMED_RECORDS])  # for the report's speed
    gate_records = records["validation"] or stand_ins

    samples = (part.sample("train", MAX_RECORDS) for part in datasets)
    trained = filter(None, chain.from_iterable(zip_longest(*samples)))
    data = FitData(
        predictions["calibration"],
        predictor,
        trained,
        predictions["validation"],
        promised,
        inherited,
        traffic,
    )
    # Training showed the guard these states. A run that is repeated keeps all that it fitted before.
    skip = {*STEPS} - {fit_topics} if model.manifest.calibration else {fit_guard}
    if model.manifest.topics and model.manifest.topics.limit is not None:
        skip.add(fit_topics)
    model = fit(model, data, skip)

    predictions = {split: predictor.escalated(model, group) for split, group in predictions.items()}
    judgement = judge(
        model, gate_records, policy or load_policy(), champion, predictor, predictions["validation"]
    )
    evaluations = {
        split: build_evaluation(model, predictions[split]) for split in HELD_OUT[:2] if records[split]
    }
    frozen = None
    if baseline:
        training = dataset.sample("train", MAX_BASELINE_RECORDS)
        tested = truth.select_judged(predictions["test"], enough=1)
        frozen = frozen_baseline(
            baseline, model.manifest.spec.questions or [], training, tested, model, vectors
        )
    evaluations["test"] = with_baseline(model, predictions["test"], predictor)
    if frozen:
        evaluations["test"].frozen_encoder = frozen
    names = {
        split: f"the {split} split" if records[split] or not stand_ins else FOLDS_NAME for split in HELD_OUT
    }
    judged_on = f"{names['validation']}, under {'the given' if policy else 'the default'} policy"
    report = Report.build(judgement, predictions["test"], names["test"], judged_on, evaluations["test"])
    lines = as_lines(gate_records)
    model = model.with_manifest(escalation=teacher or model.manifest.escalation)
    model = replace(model, checkpoint=None)  # its files are this node's
    return RunEvaluation(model, evaluations, judgement.checks, judgement.verdict, report, lines)


def register(
    registry: Registry, checkpoint: Path, run: Run, last_step: int, finished: RunEvaluation
) -> Version:
    metrics = {
        name: value
        for split, evaluation in finished.evaluations.items()
        for name, value in evaluation.headline(split).items()
    }
    # After the last step, so that `validation.accuracy` ends its curve and does not begin it.
    run.log_metrics(
        {"temperature": finished.model.manifest.temperatures.temperature, **metrics}, last_step + 1
    )
    document = {str(split): evaluation.dump() for split, evaluation in finished.evaluations.items()}
    run.log_document(document | {"checks": finished.checks}, "evaluation.json")
    evidence = {REPORT: finished.report.html(), VALIDATION: finished.validation_lines}
    version = registry.register(checkpoint, run, metrics, evidence)
    run.log_text(finished.report.html(version.label), REPORT)  # only now has it a number
    registry.note_verdict(version, finished.verdict.passed)
    return version
