"""The policy's rules for each question. A whole model's figures would hide the one that is of no use."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from branchwise.lifecycle.policy import QuestionLimits
from branchwise.lifecycle.report.sentences import list_names
from branchwise.lifecycle.results.versions import Rule
from branchwise.lifecycle.rules import IS_AGREEMENT, Judgement
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality import metrics, truth
from branchwise.quality.bootstrap import standard_error
from branchwise.quality.detection import measure_detection
from branchwise.quality.handling import find_actions
from branchwise.quality.predictions import Prediction
from branchwise.quality.skill import MIN_CASES, Skill, bound_calibration_error

SUGGESTED_RECALL = 0.8


def _judge_pair(
    model: ResolvedModel, predictions: Sequence[Prediction], limits: QuestionLimits
) -> Iterator[Rule]:
    if limits.escalation_loss is None or not model.manifest.escalation:
        return
    pair_N = np.array([prediction.is_right for prediction in predictions], float)
    alone_N = np.array([prediction.is_right_alone for prediction in predictions], float)
    noise = limits.standard_errors * standard_error(
        alone_N - pair_N, np.array([each.group for each in predictions])
    )
    passed = bool((alone_N - pair_N).mean() - noise <= limits.escalation_loss)
    detail = f"The pair has {pair_N.mean():.3f}, and the small model alone {alone_N.mean():.3f}."
    mend = " Escalate to a better model, or stop with `branchwise models escalate MODEL --stop`."
    yield Rule("escalation_loss", passed, detail + mend * (not passed))


def judge_question(
    model: ResolvedModel, predictions: Sequence[Prediction], limits: QuestionLimits
) -> Iterator[Rule]:
    """Yields the rules on one question's answers, each named by its key alone."""
    calibration = model.manifest.temperatures
    if limits.ece is not None:
        ece, least = bound_calibration_error(
            metrics.tabulate(predictions, calibration), limits.standard_errors
        )
        detail = f"{ece:.3f}, and at least {least:.3f} allowing for noise; the limit is {limits.ece:g}."
        mend = " Run `branchwise calibrate` on records like these."
        yield Rule("ece", least <= limits.ece, detail + mend * (least > limits.ece))
    yield from _judge_pair(model, predictions, limits)

    detection = measure_detection(predictions, find_actions(predictions, model.tier, model.questions))
    if limits.other_cases is not None:
        passed = detection.other_cases >= limits.other_cases
        detail = (
            f"{detection.other_cases:,} of the {len(predictions):,} cases are not {detection.commonest!r}, "
            f"counting a group as one; the floor is {limits.other_cases}."
        )
        mend = " So few cannot show that it finds them. Label more of them, and train again or give --data."
        yield Rule("other_cases", passed, detail + mend * (not passed))
        if not passed:
            return

    skill = Skill.measure(predictions, calibration)
    ranks_well = skill.evidence > limits.standard_errors
    if limits.skill is not None:
        detail = f"Its log loss is {skill.loss:.3f}, and the frequencies' {skill.frequencies_loss:.3f}."
        passed = ranks_well and skill.share > limits.skill
        if not ranks_well:
            detail += (
                f" On {len(predictions):,} cases, it tells the answers apart no better than chance might. "
                "Label more rows, or check that the state holds the answer."
            )
        elif not passed:
            detail += f" It must be lower by over {limits.skill:.1%}."
        yield Rule("skill", bool(passed), detail)
    if limits.recall is not None:
        passed = detection.others_found >= limits.recall
        detail = (
            f"It finds {detection.others_found:.3f} of the cases that need another answer than "
            f"{detection.usual!r}; the floor is {limits.recall:g}."
        )
        if not passed and ranks_well and detection.rare:
            target = f"{predictions[0].question_id}={detection.rare}:{max(SUGGESTED_RECALL, limits.recall):g}"
            command = shlex.join(["branchwise", "thresholds", model.uri, "--min-recall", target])
            detail += f" Its ranking has skill, so the threshold is the trouble. Run `{command}`."
        yield Rule("recall", passed, detail)


def judge_questions(result: Judgement, answered: Sequence[Prediction], limits: QuestionLimits) -> None:
    """Adds each question's rules. One with too few real labels is judged on a teacher's answers, if any."""
    model = result.model
    enough = truth.MIN_REAL_LABELS if result.teachers else MIN_CASES
    too_few = []
    for name, rows in metrics.rows_by_question(answered, None, MIN_CASES).items():
        predictions = truth.select_judged([answered[row] for row in rows], enough)
        if len(predictions) < MIN_CASES:
            too_few += [each.question_id for each in predictions]
            continue
        kind = IS_AGREEMENT if truth.list_teachers(predictions) else ""
        for rule in judge_question(model, predictions, limits):
            result.rules.append(
                Rule(f"per_question.{rule.name} of {name!r}", rule.passed, rule.detail + kind)
            )
    # A small loss on each question may be clear only in their sum.
    if len({each.question_id for each in result.predictions}) > 1:
        for rule in _judge_pair(model, result.predictions, limits):
            result.rules.append(replace(rule, name=f"per_question.{rule.name}"))
    trained = {
        known.id
        for known in model.manifest.spec.questions or ()
        if not (known.superseded or known.is_wildcard)
    }
    unasked = sorted(trained - {each.question_id for each in answered})
    if answered and (unjudged := list(dict.fromkeys([*too_few, *unasked]))):
        result.notes.append(f"These questions have too few cases to be judged: {list_names(unjudged)}.")
