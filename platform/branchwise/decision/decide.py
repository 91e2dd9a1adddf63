"""From logits to decisions: the calibration, the guard and the costs, for a whole batch at once.

Shapes: N states, Q questions, P the outcomes of all the questions, end to end.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from branchwise.contract.answers import WORDS_SUFFIX, StateWarning
from branchwise.contract.costs import REVIEW
from branchwise.decision.batch import REASONS, Decisions, Note
from branchwise.decision.guard import Guard
from branchwise.decision.layout import measure_leads
from branchwise.decision.questions import PreparedQuestions
from branchwise.decision.words import Words
from branchwise.errors import BranchwiseError
from branchwise.formats.manifest import Calibration


@dataclass(frozen=True)
class Tier:
    """One of those who may answer a version's questions. They are asked in order."""

    name: str
    calibration: Calibration
    guard: Guard | None
    threshold: float | None = None
    """An answer whose top probability is under this goes to the next tier. The last tier has none."""
    words: Words | None = None
    """What answers before its backbone does."""
    takes_over: bool = False
    """Whether each question's own lead holds in place of the threshold, and one with none always goes on."""


class FirstAnswers(NamedTuple):
    """What the words make of some states that were all asked the same questions."""

    logits_NP: np.ndarray
    is_sure_NQ: np.ndarray
    is_vouched_N: np.ndarray
    """Whether they are sure of all their questions, asked or not. The topic of every other state is judged,
    and that of such a state never is, so that no warning depends on which questions were asked."""
    warnings: dict[int, list[StateWarning]]
    left: list[int]
    """The rows that go on to the engine."""


def read_words(tier: Tier, questions: PreparedQuestions, states: Sequence[Any]) -> FirstAnswers | None:
    """Returns the words' answers, if the tier has words. They take no state that is unfamiliar or flagged."""
    if not tier.words:
        return None
    layout = questions.layout
    warnings = tier.guard.check(states) if tier.guard else {}
    logits_NR, is_familiar_N = tier.words.read(states)
    if warnings:
        is_familiar_N[list(warnings)] = False
    is_sure_NT = tier.words.find_sure(logits_NR) & is_familiar_N[:, None]
    is_sure_NQ = is_sure_NT.take(layout.words_questions_Q, 1) & layout.has_words_Q
    is_vouched_N = np.logical_and.reduce(is_sure_NT, 1)
    left = (~is_vouched_N).nonzero()[0].tolist() if layout.all_have_words else list(range(len(states)))
    logits_NP = logits_NR.take(layout.words_columns_P, 1)
    return FirstAnswers(logits_NP, is_sure_NQ, is_vouched_N, warnings, left)


def _calibrate(
    name: str, calibration: Calibration, questions: PreparedQuestions, logits: np.ndarray
) -> np.ndarray:
    layout = questions.layout
    logits_NP = logits.reshape(-1, len(layout.levels_P)).astype(float)
    if not math.isfinite(np.add.reduce(logits_NP, None)):
        number = 1 + np.nonzero(~np.isfinite(layout.sum(logits_NP)))[1][0]
        raise BranchwiseError(f"{name} gave a non-finite answer to question number {number}.")
    return layout.look_up_scaling(calibration).apply(logits_NP)


def _join_to_words(
    tier: Tier,
    questions: PreparedQuestions,
    first: FirstAnswers,
    logits: np.ndarray | None,
    vectors: np.ndarray | None,
) -> tuple[np.ndarray, dict[int, list[StateWarning]]]:
    """Returns the probabilities and the warnings. A sure answer stays, though a sibling sent its state on."""
    assert tier.words
    p_NP = _calibrate(tier.name, tier.words.settings.calibration, questions, first.logits_NP)
    warnings = {row: list(own) for row, own in first.warnings.items()}
    if logits is not None and first.left:
        left = np.array(first.left)
        is_sure = questions.layout.spread(first.is_sure_NQ[left])
        p_NP[left] = np.where(is_sure, p_NP[left], _calibrate(tier.name, tier.calibration, questions, logits))
        is_judged = ~first.is_vouched_N[left]
        if tier.guard and vectors is not None and is_judged.any():
            tier.guard.check_topics(left[is_judged].tolist(), vectors[is_judged], warnings)
    return p_NP, warnings


def decide(
    tier: Tier,
    questions: PreparedQuestions,
    logits: np.ndarray | None,
    states: Sequence[Any],
    vectors: np.ndarray | None = None,
    first: FirstAnswers | None = None,
) -> Decisions:
    """Returns a tier's decisions on states that were all asked the same questions.

    With `first`, the logits and the vectors are only those of the rows that the words left.
    """
    layout = questions.layout
    if first:
        p_NP, warnings = _join_to_words(tier, questions, first, logits, vectors)
    else:
        assert logits is not None
        p_NP = _calibrate(tier.name, tier.calibration, questions, logits)
        warnings = tier.guard.check(states, vectors) if tier.guard else {}
    winners_NQ, tops_NQ = layout.find_winners(p_NP)

    doubts_NQ = find_doubts(questions, winners_NQ, warnings) if warnings else None
    actions_NQ = layout.default_actions_1Q.repeat(len(states), 0)
    apply_costs(questions, p_NP, doubts_NQ, actions_NQ)

    author = None if tier.threshold is None and not first else tier.name
    notes = [Note(standing.warnings, author) for standing in questions.standings]
    indices_NQ = layout.indices_1Q.repeat(len(states), 0)
    if first:
        indices_NQ += len(notes) * first.is_sure_NQ
        notes += [Note(note.warnings, tier.name + WORDS_SUFFIX) for note in notes]
    decisions = Decisions(tier.name, p_NP, winners_NQ, tops_NQ, actions_NQ, warnings, notes, indices_NQ)
    if tier.threshold is not None:
        is_unsure_NQ, untrained = tops_NQ < tier.threshold, layout.untrained
        if tier.takes_over:
            untrained = [index for index, lead in enumerate(layout.min_leads) if lead is None]
            for index, lead in enumerate(layout.min_leads):
                if lead is not None:
                    is_unsure_NQ[:, index] = measure_leads(p_NP[:, layout.spans[index]]) < lead
        reasons_NQ = is_unsure_NQ * REASONS.index("unsure")
        if doubts_NQ is not None:
            reasons_NQ = np.where(doubts_NQ, doubts_NQ, reasons_NQ)
        reasons_NQ[:, untrained] = REASONS.index("untrained")
        decisions.reasons_NQ = reasons_NQ if reasons_NQ.any() else None
    return decisions


def find_doubts(
    questions: PreparedQuestions, winners_NQ: np.ndarray, warnings: Mapping[int, Sequence[StateWarning]]
) -> np.ndarray:
    """Returns (N, Q): what the states' warnings say against each answer, as an index of `REASONS`.

    `off_topic` only confirms an answer of "out of scope".
    """
    layout = questions.layout
    doubts_NQ = np.zeros(winners_NQ.shape, int)
    unfamiliar = [row for row, own in warnings.items() if any(one.type != "off_topic" for one in own)]
    doubts_NQ[unfamiliar] = REASONS.index("unfamiliar")
    if rows := [row for row, own in warnings.items() if any(one.type == "off_topic" for one in own)]:
        is_confirmed = layout.is_out_of_scope_P[layout.starts_Q + winners_NQ[rows]]
        doubts_NQ[rows] = np.where(is_confirmed, doubts_NQ[rows], REASONS.index("off_topic"))
    return doubts_NQ


def apply_costs(
    questions: PreparedQuestions, p_NP: np.ndarray, doubts_NQ: np.ndarray | None, actions_NQ: np.ndarray
) -> None:
    """Sets the action of each question that has costs: the cheapest, or review for a doubted answer."""
    for index, columns, policy, names in questions.layout.priced:
        actions_NQ[:, index] = names[policy.choose(p_NP.take(columns, 1))]
        if doubts_NQ is not None:
            actions_NQ[doubts_NQ[:, index] > 0, index] = REVIEW
