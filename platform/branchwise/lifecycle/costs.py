"""Giving a model what its mistakes cost, or what its actions must hold to."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from branchwise.contract.costs import Costs
from branchwise.contract.promises import Promises, apply_promises
from branchwise.errors import InputError
from branchwise.formats.yaml import Versioned, read_settings, yaml_format
from branchwise.lifecycle.held_out import read_own_records
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promises import fit_questions, group_by_policy, tabulate_answers, warn_of_unproven
from branchwise.lifecycle.records import Data, calibration_records, gate_records
from branchwise.lifecycle.results.promises import FittedPromise, ThresholdsResult
from branchwise.lifecycle.revisions import read_metrics, store
from branchwise.loading.resolve import ResolvedModel, fetch_model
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


def _report_promises(
    model: ResolvedModel, predictions: Sequence[Prediction], names: Sequence[str], result: ThresholdsResult
) -> None:
    by_name = group_by_policy(model, predictions)
    result.thresholds, result.promises = [], []
    for name in names:
        promises = [promise for question, promise in model.manifest.promises if question == name]
        outcomes, p_NK, gold_N, is_doubted_N = tabulate_answers(model, by_name[name])
        actions_N = apply_promises(promises, outcomes, p_NK)
        is_handled_N = (actions_N < len(outcomes)) & ~is_doubted_N
        for promise in promises:
            flagged = None
            if promise.answer in outcomes:
                flagged = float(np.mean(~is_handled_N | (actions_N == outcomes.index(promise.answer))))
            shares = {"handled": float(is_handled_N.mean()), "flagged": flagged}
            result.promises.append(FittedPromise(**promise.model_dump(), question=name, **shares))
            if promise.kind == "error_rate":
                result.thresholds.append(
                    {
                        "question": name,
                        "threshold": promise.threshold if is_handled_N.any() else 1.0,
                        "questions": len(gold_N),
                        "automated": int(is_handled_N.sum()),
                        "wrong": int((actions_N != gold_N)[is_handled_N].sum()),
                    }
                )


def set_costs(
    name: str,
    data: Data | None,
    costs: Path | None,
    is_dry_run: bool = False,
    promises: Promises | None = None,
) -> ThresholdsResult:
    """Stores the costs in a file, and promises. An error rate is for each question that the file lacks."""
    given_costs = read_settings(CostsFile, costs).costs if costs else {}
    model = fetch_model(name)
    if not model.manifest.calibration:
        raise InputError(
            f"{model.uri} is not calibrated, so its costs would mislead. Run `branchwise calibrate`."
        )
    read_own = read_own_records if promises else gate_records
    records = read_own(model) if data is None else calibration_records(model, data)
    if not records:
        raise InputError(f"{model.uri} holds no validation records. Give DATA.")
    plain = [record for _, record in records]
    policies = thresholds.bind(given_costs, plain, model.manifest.policies)
    names: list[str] = []
    if promises:
        policies, names = thresholds.bind_promises(promises, plain, policies, given_costs)
        if not (names or given_costs):
            raise InputError("These records have no question that can be given a threshold.")
    priced = model.with_manifest(policies=policies)
    answered = LocalPredictor().predict(priced, records)
    predictions = _judged_apart(answered)
    result = ThresholdsResult(model=model.uri, costs=[])
    if teachers := truth.list_teachers(predictions):
        result.agreement_with = teachers
        logger.warning("Warning: for lack of real labels, an error here is a disagreement with the teacher.")
    if promises:
        priced = fit_questions(priced, records, answered, names)
        # An error rate is for many questions at once, so one that is unmet does not hold up the others.
        named = {*promises.min_recall, *promises.min_precision}
        unmet = [pair for pair in priced.manifest.promises if pair[0] in named and pair[1].status == "unmet"]
        implied = [
            (question, promise)
            for question, promise in priced.manifest.promises
            if question in names and promise.is_implied and promise.status == "unmet"
        ]
        if not given_costs and {question for question, _ in implied} == set(names):
            unmet = implied
        if unmet:
            reasons = " ".join(f"{question}: {promise.describe()}" for question, promise in unmet)
            instead = ", which takes the place of the version's own rows" * (data is None)
            raise InputError(
                f"{reasons} Nothing is stored. Ask for less, or give more labels as DATA{instead}."
            )
        warn_of_unproven(priced.manifest, is_brief=True)
        _report_promises(priced, predictions, names, result)
    result.costs = thresholds.sweep(predictions, priced.manifest)
    if not is_dry_run:
        result.model = store(priced, "with promises" if names else "with costs", read_metrics(model))
    return result
