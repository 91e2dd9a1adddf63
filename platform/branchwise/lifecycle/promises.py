"""Fitting a model's promises to the actions that its callers get, on rows that chose nothing else."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress

import numpy as np

from branchwise.contract.costs import ActionPolicy
from branchwise.contract.promises import DEFAULT_CONFIDENCE, Promise
from branchwise.contract.records import SourcedRecords
from branchwise.decision.decide import find_doubts
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.held_out import find_unused
from branchwise.lifecycle.predictor import Predictor, find_escalated
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality import truth
from branchwise.quality.predictions import Prediction, decide_predictions
from branchwise.quality.promises import (
    LabelledAnswers,
    fit_accuracy,
    fit_question,
    list_divisions,
    pick_one_of_each,
)

# The larger model answers them all.
MAX_PAIR_RECORDS = 2000

logger = logging.getLogger(__name__)


def tabulate_answers(
    model: ResolvedModel, predictions: Sequence[Prediction], menu: Sequence[str] = ()
) -> LabelledAnswers:
    """Returns one question's answers, with the doubts of whichever guards saw each state."""
    outcomes = sorted({*menu, *(name for each in predictions for name in each.question.outcomes)})
    columns = {name: index for index, name in enumerate(outcomes)}
    p_NK = np.zeros((len(predictions), len(outcomes)))
    is_doubted_N = np.zeros(len(predictions), bool)
    for rows, questions, decisions in decide_predictions(model.tier, model.questions, predictions):
        asked = [columns[name] for name in predictions[rows[0]].question.outcomes]
        p_NK[np.ix_(rows, asked)] = decisions.probabilities_NP
        warnings = {
            number: [*decisions.state_warnings.get(number, ()), *predictions[row].later_warnings]
            for number, row in enumerate(rows)
        }
        is_doubted_N[rows] = find_doubts(questions, decisions.winners_NQ, warnings)[:, 0] > 0
    gold_N = np.array([columns[prediction.gold_name] for prediction in predictions], int)
    return LabelledAnswers(outcomes, p_NK, gold_N, is_doubted_N)


def _select_cases(predictions: Sequence[Prediction]) -> list[Prediction]:
    judged = truth.select_judged(predictions)
    return [judged[row] for row in pick_one_of_each([each.group for each in judged])]


def _identify_unused(
    model: ResolvedModel, records: SourcedRecords, predictions: Sequence[Prediction]
) -> set[int]:
    """Returns the `id` of each of the records' predictions that is of a row which chose nothing."""
    counts = [len(record.questions) * record.num_prefixes for _, record in records]
    return set(map(id, compress(predictions, np.repeat(find_unused(model, records), counts))))


def _prove_or_estimate(
    fit: Callable[[list[Prediction], int], list[Promise]], predictions: Sequence[Prediction], unused: set[int]
) -> list[Promise]:
    """Fits on the rows that chose nothing. If those are too few, all the rows may give an estimate."""
    every = _select_cases(predictions)
    is_agreement = bool(truth.list_teachers(every))
    alike = [each for each in predictions if bool(each.question.taught_by) == is_agreement]
    clean = _select_cases([each for each in alike if id(each) in unused])
    promises = fit(clean, 0)
    if len(clean) < len(every) and any(promise.status == "unmet" for promise in promises):
        promises = fit(every, len(every) - len(clean))
    return [promise.model_copy(update={"is_agreement": is_agreement}) for promise in promises]


def group_by_policy(model: ResolvedModel, predictions: Sequence[Prediction]) -> dict[str, list[Prediction]]:
    by_name = defaultdict(list)
    for prediction in predictions:
        if policy := model.questions.standing(prediction.question).policy:
            by_name[policy.name].append(prediction)
    return by_name


def _fit_policy(
    model: ResolvedModel, policy: ActionPolicy, cases: list[Prediction], used: int
) -> list[Promise]:
    menu = [*policy.question.outcomes, *(each.answer for each in policy.promises if each.answer)]
    return fit_question(policy.promises, tabulate_answers(model, cases, menu), used)


def _withdraw(promise: Promise) -> Promise:
    return promise.model_copy(update={"status": "estimated"}) if promise.status == "proven" else promise


def fit_questions(
    model: ResolvedModel,
    records: SourcedRecords,
    predictions: Sequence[Prediction],
    names: Collection[str] | None = None,
) -> ResolvedModel:
    """Fits the promises of those questions, or of all. `predictions` are what callers get for the records.

    A question that no record asks keeps its thresholds, but only as estimates.
    """
    by_name = group_by_policy(model, predictions)
    unused = _identify_unused(model, records, predictions)
    # A question has a policy for each of its wordings and menus, of which the latest is last.
    latest = {policy.name: policy for policy in model.manifest.policies if policy.promises}
    fitted = {
        name: _prove_or_estimate(partial(_fit_policy, model, policy), by_name[name], unused)
        if name in by_name
        else list(map(_withdraw, policy.promises))
        for name, policy in latest.items()
        if names is None or name in names
    }
    policies = [
        policy.with_promises(fitted[policy.name]) if policy.promises and policy.name in fitted else policy
        for policy in model.manifest.policies
    ]
    return model.with_manifest(policies=policies)


def target_accuracy(accuracy: float, confidence: float | None = None) -> Promise:
    rate = min(max(accuracy, 1e-6), 1 - 1e-6)  # no number of labels proves 1
    return Promise(kind="accuracy", rate=rate, confidence=confidence or DEFAULT_CONFIDENCE)


def fit_pair(
    model: ResolvedModel, target: Promise, records: SourcedRecords, predictor: Predictor
) -> tuple[Promise, float]:
    """Returns the promise of the pair's accuracy, and its threshold or, if it is unmet, the best one."""
    records = sorted(records, key=lambda pair: pair[1].split_hash())[:MAX_PAIR_RECORDS]
    predictions = predictor.predict_alone(model, records)
    own = _select_cases(predictions)
    larger = dict(zip(map(id, own), predictor.by_the_larger(model, own), strict=True))
    temperatures = model.manifest.temperatures
    best = 0.0

    def fit(cases: list[Prediction], used: int) -> list[Promise]:
        nonlocal best
        both = [each for case in cases for each in (case, larger[id(case)])]
        tops_N2 = np.reshape([math.exp(each.log_probabilities(temperatures).max()) for each in both], (-1, 2))
        is_wrong_N2 = np.reshape([not each.is_right for each in both], (-1, 2))
        divisions = list_divisions(tops_N2, is_wrong_N2, np.array(find_escalated(model, cases, 0), bool))
        best = float(divisions.thresholds_T[::-1][divisions.failures_T[::-1].argmin()])
        return [fit_accuracy(target, divisions, used)]

    (promise,) = _prove_or_estimate(fit, own, _identify_unused(model, records, predictions))
    return promise, best if promise.threshold is None else promise.threshold


def warn_of_unproven(manifest: Manifest, is_brief: bool = False) -> None:
    """`is_brief` is for a command whose result describes each promise."""
    for name, promise in manifest.promises:
        if promise.status != "proven":
            is_reviewed = promise.status == "unmet" and promise.kind != "accuracy"
            sentence = f"It has not proven {promise.spell()}." if is_brief else promise.describe()
            logger.warning(
                "Warning: %s: %s%s", name, sentence, " Until then, all go to review." * is_reviewed
            )
