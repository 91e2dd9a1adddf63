"""Setting a student's thresholds by the traffic that its teacher answered, and the gate's rule for it."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from branchwise.contract.records import Record
from branchwise.decision.layout import measure_leads
from branchwise.errors import TokenLimitError
from branchwise.formats.takeover import MIN_OUTCOMES, LearnedQuestion, Takeover, TrafficCase
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promises import tabulate_answers
from branchwise.lifecycle.results.versions import Rule
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality.takeover import Proven, allot_risk, bound_differences, bound_loss

# An audit's limit must stay under 1, or no difference could be evidence of a change.
MAX_DIFFERENCES = 0.9

logger = logging.getLogger(__name__)


def _answer(
    model: ResolvedModel, question: LearnedQuestion, cases: Sequence[TrafficCase], predictor: LocalPredictor
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the student's answers and their leads, which are 0 where it would not answer at all."""
    asked = model.questions.by_id[question.id]
    labelled = {question.id: asked.model_dump() | {"target": {asked.outcomes[0]: 1.0}}}
    blank = Record.model_validate({"state": "", "questions": labelled})
    binding = predictor.bind(model, {question.id: asked})
    records = {}
    for row, case in enumerate(cases):
        with suppress(TokenLimitError):
            binding.check(case.state)
            records[row] = "the log", blank.model_copy(update={"state": case.state})
    answers_N, leads_N = np.full(len(cases), None), np.zeros(len(cases))
    table = tabulate_answers(
        model, predictor.predict_as_served(model, list(records.values())), asked.outcomes
    )
    answers_N[list(records)] = np.array(table.outcomes, object)[table.p_NK.argmax(1)]
    leads_N[list(records)] = measure_leads(table.p_NK) * ~table.is_doubted_N
    return answers_N, leads_N


def choose_threshold(
    takeover: Takeover,
    question: LearnedQuestion,
    cases: Sequence[TrafficCase],
    answers_N: np.ndarray,
    leads_N: np.ndarray,
) -> LearnedQuestion:
    """Returns the question with the looser of the thresholds that the teacher and the outcomes prove.

    Either keeps the accuracy within the allowed share of the teacher's, and only outcomes let it pass that.
    """
    teachers_N = np.array([case.teacher for case in cases], object)
    labels_N = np.array([case.label for case in cases], object)
    has_label_N = np.array([case.label is not None for case in cases], bool)
    has_outcomes = has_label_N.sum() >= MIN_OUTCOMES
    allowed = 1 - takeover.agreement
    risk = allot_risk(takeover.confidence, takeover.attempt) / len(takeover.questions) / (1 + has_outcomes)
    proven: Proven | None = None
    found: dict[str, object] = {
        "judged_by": "teacher",
        "may_differ": None,
        "cases": int((~has_label_N).sum()),
    }
    if found["cases"]:
        proven = bound_differences(
            leads_N[~has_label_N], (answers_N != teachers_N)[~has_label_N], allowed, risk
        )
    if has_outcomes:
        # A teacher that was not asked counts as right.
        is_teacher_wrong_N = (teachers_N != labels_N) & teachers_N.astype(bool)
        losses_N = (answers_N != labels_N).astype(int) - is_teacher_wrong_N
        by_outcomes = bound_loss(leads_N[has_label_N], losses_N[has_label_N], allowed, risk)
        if by_outcomes and not (proven and proven.min_lead <= by_outcomes.min_lead):
            proven = by_outcomes
            differs_N = ((answers_N != teachers_N) & (leads_N >= proven.min_lead))[~has_label_N]
            usual = (differs_N.sum() + 2 * math.sqrt(differs_N.sum())) / max(1, len(differs_N))
            may_differ = min(MAX_DIFFERENCES, float(usual) + allowed)
            found = {"judged_by": "outcomes", "cases": int(has_label_N.sum()), "may_differ": may_differ}
    unproven = {"min_lead": None, "share": 0, "failures": 0, "gains": 0}
    return question.model_copy(update=found | (proven._asdict() if proven else unproven))


def fit_questions(
    model: ResolvedModel, sample: Sequence[TrafficCase], predictor: LocalPredictor
) -> ResolvedModel:
    """With no sample, as after `calibrate`, the thresholds no longer hold, and the teacher answers again."""
    takeover = model.manifest.takeover
    assert takeover
    if takeover.taken and not sample:
        logger.warning("Warning: its answers have changed, so it leaves every question to its teacher.")
    questions = []
    for question in takeover.questions:
        is_trained = question.id in model.questions.by_id
        cases = [case for case in sample if case.key == question.key and is_trained]
        answers = _answer(model, question, cases, predictor) if cases else (np.empty(0), np.empty(0))
        questions.append(choose_threshold(takeover, question, cases, *answers))
    return model.with_manifest(takeover=takeover.model_copy(update={"questions": questions}))


def judge_takeover(takeover: Takeover, champions: Takeover | None) -> Rule:
    """Passes a student that answers as large a share as the champion does, or has newer outcomes."""
    learned = {question.key: question for question in takeover.questions}
    earlier = [
        (question, learned[key])
        for key, question in (champions.taken if champions else {}).items()
        if key in learned and learned[key].breaches == question.breaches
    ]
    share, before = sum(each.share for each in takeover.questions), sum(old.share for old, _ in earlier)
    has_new_outcomes = any(new.labels > old.labels for old, new in earlier)
    count = max(1, len(learned))
    detail = f"It is proven for {share / count:.0%} of a question's answers"
    detail += f", and the champion for {before / count:.0%}."
    detail += " It has newer outcomes, which outrank that." * has_new_outcomes
    return Rule("takeover", has_new_outcomes or (share > 0 and share >= before), detail)
