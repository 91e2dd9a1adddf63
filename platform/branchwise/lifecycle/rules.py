"""A policy's rules, applied to figures that are already measured."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

import numpy as np

from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.policy import Margins, Policy
from branchwise.lifecycle.results.versions import Rule, Verdict
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality.metrics import bootstrap_mean, group_rows, summarise, tabulate
from branchwise.quality.predictions import Prediction
from branchwise.quality.results import Check, Checks
from branchwise.quality.truth import list_teachers

Answers = tuple[Sequence[Prediction], Manifest]

IS_AGREEMENT = " This is agreement with the teacher."
_NEED_LABELS = (
    "accuracy",
    "accuracy_over_majority",
    "macro_f1",
    "automatable",
    "ece",
    "nll",
    "brier",
    "confident_errors",
)
_MENDS = {
    "real_labels": " `branchwise review` picks rows to label.",
    "questions": " Give --data, or train with a larger validation split.",
    "calibration_questions": " Run `branchwise calibrate` on more, or train with a larger calibration split.",
    "ece": " It reads high on under a few hundred questions: give --data with more, or calibrate again.",
}


@dataclass(frozen=True)
class Difference:
    """The gap between the candidate and the champion, in one metric and on the same questions."""

    task: str | None
    metric: str
    questions: int
    candidate: float
    champion: float
    interval: list[float] | None
    """The bootstrap interval of the candidate's figure less the champion's."""
    margin: float
    finding: Literal["not worse", "unsure", "worse"]
    is_agreement: bool = False

    def rule(self, policy: Policy, is_anchored: bool = False) -> Rule:
        """`is_anchored` says that the other model is the candidate's start."""
        section = "overall" if self.task is None else "anchored" if is_anchored else "per_task"
        margins = getattr(policy, section)
        name = f"{section}.{self.metric}" + ("" if self.task is None else f" of {self.task!r}")
        other = "its start's" if is_anchored else "the champion's"
        detail = f"{self.candidate:.3f} against {other} {self.champion:.3f} on {self.questions:,} questions"
        if self.interval:
            detail += f", a difference of {self.interval[0]:+.3f} to {self.interval[1]:+.3f}"
        detail += f"; the margin is {self.margin:g}."
        if self.finding == "unsure":
            detail += " They are too few to tell."
        if self.is_agreement:
            detail += IS_AGREEMENT
        passed = self.finding == "not worse" or (self.finding == "unsure" and margins.when_unsure == "pass")
        return Rule(name, passed, detail)


def _differences(
    task: str | None, candidate_table: np.ndarray, champion_table: np.ndarray, margins: Margins
) -> Iterator[Difference]:
    for metric, towards_worse in (("accuracy", -1), ("nll", 1)):
        margin = getattr(margins, metric)
        if margin is None:
            continue
        gaps = candidate_table[metric] - champion_table[metric]
        interval = bootstrap_mean(gaps, candidate_table["group"], 1 - margins.confidence)
        candidate = float(candidate_table[metric].mean())
        champion = float(champion_table[metric].mean())
        # One group gives no interval, and is judged by the difference itself.
        ends = interval or [candidate - champion, candidate - champion]
        low, high = sorted(towards_worse * end for end in ends)
        finding: Literal["not worse", "unsure", "worse"] = "unsure"
        if high <= margin + 1e-5:  # or rounding alone would fail an equal model at a margin of 0
            finding = "not worse"
        elif low > 0 and towards_worse * (candidate - champion) > margin:
            finding = "worse"
        yield Difference(task, metric, len(candidate_table), candidate, champion, interval, margin, finding)


def compare(
    candidate: Answers, other: Answers, overall: Margins | None, per_task: Margins
) -> list[Difference]:
    """Returns the differences overall, if that has margins, and by task.

    Both models answered the same questions in the same order, so the bootstrap is paired.
    """
    own, theirs = (tabulate(answers, manifest.temperatures) for answers, manifest in (candidate, other))
    differences = list(_differences(None, own, theirs, overall)) if overall else []
    for task, rows in group_rows("tasks", candidate[0]).items():
        differences += _differences(task, own[rows], theirs[rows], per_task)
    is_agreement = bool(list_teachers(candidate[0]))
    return [replace(difference, is_agreement=is_agreement) for difference in differences]


def _check_detail(name: str, check: Check) -> str:
    if name == "forgery":
        return f"Text forged {check['forged_delimiters']} delimiters."
    return f"A probability moved by at most {check['gap']:.1e}, and a logit by {check['logit_gap']:.1e}."


def standalone_rules(
    manifest: Manifest, predictions: Sequence[Prediction], checks: Checks, policy: Policy
) -> Iterator[Rule]:
    """Yields the policy's rules that need no champion."""
    if policy.calibrated:
        fitted = manifest.calibration
        detail = f"On {fitted.questions:,} questions." if fitted else "It is not. Run `branchwise calibrate`."
        if fitted and fitted.is_agreement:
            detail += " Their answers were a teacher's."
        yield Rule("calibrated", fitted is not None, detail)
    if policy.keeps_promises and manifest.promises:
        unmet = [f"{name}: {each.describe()}" for name, each in manifest.promises if each.status == "unmet"]
        yield Rule("keeps_promises", not unmet, " ".join(unmet) or "It has a threshold for each target.")
    for name in policy.checks:
        yield Rule(f"checks.{name}", checks[name]["passed"], _check_detail(name, checks[name]))
    if not predictions:
        yield Rule("validation", False, "It has no labelled records that it did not train on. Give --data.")
        return
    measured = summarise(tabulate(predictions, manifest.temperatures))
    is_agreement = bool(list_teachers(predictions))
    figures = measured.model_dump() | {
        "real_labels": 0 if is_agreement else len(predictions),
        "escalated": fmean(prediction.is_escalated for prediction in predictions),
        "accuracy_over_majority": round(measured.accuracy - measured.majority, 12),
        "calibration_questions": manifest.temperatures.questions,
        "needle_recall": checks["needle"].get("recall"),
        "flip_rate": checks["option_order"].get("flip_rate"),
        "raw_flip_rate": checks["option_order"].get("raw_flip_rate"),
        "subset_flip_rate": checks["menu_subset"].get("flip_rate"),
        "irrelevant_shift": checks["irrelevant_option"].get("mean"),
    }
    for section, sign, word in (("at_least", 1, "floor"), ("at_most", -1, "limit")):
        for name, limit in getattr(policy, section).model_dump(exclude_none=True).items():
            if name == "calibration_questions" and not manifest.calibration:
                continue
            value = figures[name]
            if value is None:
                yield Rule(f"{section}.{name}", False, "These records have nothing to measure it on.")
            else:
                shown = f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
                passed = sign * (value - limit) >= 0
                mend = "" if passed else _MENDS.get(name, "")
                kind = IS_AGREEMENT if is_agreement and name in _NEED_LABELS else ""
                yield Rule(f"{section}.{name}", passed, f"{shown}; the {word} is {limit:g}.{kind}{mend}")


@dataclass
class Judgement:
    """A policy's rules as they applied to a model, with the evidence that a report shows."""

    model: ResolvedModel
    predictions: list[Prediction]
    checks: Checks
    rules: list[Rule]
    champion: str | None = None
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def teachers(self) -> list[str]:
        """Whose answers it was judged on, for lack of real labels."""
        return list_teachers(self.predictions)

    @property
    def verdict(self) -> Verdict:
        return Verdict(
            model=self.model.uri,
            champion=self.champion,
            passed=all(rule.passed for rule in self.rules),
            rules=self.rules,
            notes=self.notes,
            agreement_with=self.teachers,
            cross_validated=any(prediction.is_cross_validated for prediction in self.predictions),
        )
