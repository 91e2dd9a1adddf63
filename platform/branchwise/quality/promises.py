"""Choosing the thresholds that hold a question's promises, or a pair's accuracy, from labelled answers.

Shapes: N labelled answers, each from a group of its own, K a question's answers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from branchwise.contract.promises import Promise, apply_promises
from branchwise.quality.bounds import Candidates, bound_errors, bound_misses, list_thresholds

# The commonest answer alone "nearly meets" an error rate if it is wrong at most this many times as often.
NEARLY = 3
MAX_MINORITY = 0.25
# A later kind only sends more to review, which undoes no earlier one.
_KINDS_IN_ORDER = ("min_recall", "min_precision", "error_rate")


class LabelledAnswers(NamedTuple):
    """One question's probabilities as callers get them, with the true answers."""

    outcomes: list[str]
    p_NK: np.ndarray
    gold_N: np.ndarray
    is_doubted_N: np.ndarray
    """Whether the guard sends it to review, whatever the thresholds."""


def pick_one_of_each(groups_N: Sequence[int]) -> np.ndarray:
    """Returns one row of each group, at random, since the tests need independent cases."""
    shuffled_N = np.random.default_rng(0).permutation(len(groups_N))
    return np.sort(shuffled_N[np.unique(np.array(groups_N)[shuffled_N], return_index=True)[1]])


def _settle(target: Promise, candidates: Candidates, risk: float, rows: int, used: int) -> Promise:
    """`used` of the rows chose something else. If any did, the others alone were too few."""

    def count_needed(min_growth: float) -> int | None:
        growth = candidates.estimate_growth(target.allowed, risk, min_growth)
        return math.ceil(growth * rows) if growth else None

    index = candidates.find_loosest(target.allowed, risk)
    if index is None:
        needed = count_needed(1.02)
        cases = int(candidates.cases_T.max(initial=0))
        return target.model_copy(update={"cases": cases, "more_labels": needed and needed - rows + used})
    return target.model_copy(
        update={
            "status": "estimated" if used else "proven",
            "more_labels": count_needed(1.25 * max(1, rows - used) / rows) if used else None,
            "threshold": float(candidates.thresholds_T[index]),
            "cases": int(candidates.cases_T[index]),
            "failures": int(candidates.failures_T[index]),
        }
    )


def _imply_recalls(targets: Sequence[Promise], answers: LabelledAnswers) -> list[Promise]:
    """Returns a recall for each rare answer, if the error rate would otherwise let most of them through."""
    kinds = {target.kind: target for target in targets}
    counts_K = np.bincount(answers.gold_N, minlength=len(answers.outcomes))
    if "error_rate" not in kinds or "min_recall" in kinds or not counts_K.any():
        return []
    error = kinds["error_rate"]
    if 1 - counts_K.max() / counts_K.sum() > min(NEARLY * error.rate, MAX_MINORITY):
        return []
    recall = {"kind": "min_recall", "rate": 1 - error.rate, "is_implied": True}
    rare = (name for index, name in enumerate(answers.outcomes) if index != counts_K.argmax())
    return [error.model_copy(update=recall | {"answer": name}) for name in rare]


def _list_candidates(
    target: Promise, answers: LabelledAnswers, earlier: Sequence[Promise], is_sole_precision: bool
) -> Candidates:
    outcomes, p_NK, gold_N, is_doubted_N = answers
    if target.answer is None:
        actions_N = apply_promises(earlier, outcomes, p_NK)
        rows = np.flatnonzero((actions_N < len(outcomes)) & ~is_doubted_N)
        return bound_errors(p_NK[rows, actions_N[rows]], actions_N[rows] != gold_N[rows])
    index = outcomes.index(target.answer)
    p_N, is_so_N = p_NK[:, index], gold_N == index
    if target.kind == "min_recall":
        return bound_misses(p_N[is_so_N & ~is_doubted_N], int(is_so_N.sum()))
    # Over a half, no other answer's precision can claim the row too.
    is_open_N = ~is_doubted_N & (is_sole_precision | (p_N > 0.5))
    for other in earlier:
        if other.kind == "min_recall" and other.answer not in (None, target.answer):
            is_open_N &= p_NK[:, outcomes.index(str(other.answer))] < other.threshold
    return bound_errors(p_N[is_open_N], ~is_so_N[is_open_N])


def fit_question(promises: Sequence[Promise], answers: LabelledAnswers, used: int = 0) -> list[Promise]:
    """Returns the promises, fitted. They divide the risk, so that they hold together."""
    # Two answers may have been merged, and then the stricter promise stands.
    given = sorted((each for each in promises if not each.is_implied), key=lambda each: -each.allowed)
    targets = list({(each.kind, each.answer): each.unfitted() for each in given}.values())
    targets += _imply_recalls(targets, answers)
    targets.sort(key=lambda target: _KINDS_IN_ORDER.index(target.kind))
    risk = (1 - max(target.confidence for target in targets)) / len(targets)
    is_sole_precision = sum(target.kind == "min_precision" for target in targets) == 1
    fitted: list[Promise] = []
    for target in targets:
        earlier = [promise for promise in fitted if promise.threshold is not None]
        candidates = _list_candidates(target, answers, earlier, is_sole_precision)
        fitted.append(_settle(target, candidates, risk, len(answers.gold_N), used))
    return fitted


def list_divisions(tops_N2: np.ndarray, is_wrong_N2: np.ndarray, is_forced_N: np.ndarray) -> Candidates:
    """Returns a pair's thresholds, from escalating all to the least. The small model's column is first."""
    free = np.flatnonzero(~is_forced_N)
    order, counts_T, thresholds_T = list_thresholds(tops_N2[free, 0])
    thresholds_T[-1:] = 0

    def add_up(failures_N2: np.ndarray) -> np.ndarray:
        own, larger = failures_N2[free[order]].astype(float).T
        return failures_N2[:, 1].sum() + np.append(0, (own - larger).cumsum()[counts_T - 1])

    cases_T = np.full(len(counts_T) + 1, len(tops_N2))
    return Candidates(np.append(1.0, thresholds_T), cases_T, add_up(is_wrong_N2), add_up(1 - tops_N2))


def fit_accuracy(promise: Promise, divisions: Candidates, used: int = 0) -> Promise:
    return _settle(promise.unfitted(), divisions, 1 - promise.confidence, int(divisions.cases_T[0]), used)
