"""From logits to decisions: the calibration, the guard and the costs, for a whole batch at once.

Shapes: N states, Q questions, P the outcomes of all the questions, end to end.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from branchwise.contract.answers import StateWarning
from branchwise.contract.costs import REVIEW
from branchwise.decision.batch import REASONS, Decisions, Note
from branchwise.decision.guard import Guard
from branchwise.decision.questions import PreparedQuestions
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


def decide(
    tier: Tier,
    questions: PreparedQuestions,
    logits: np.ndarray,
    states: Sequence[Any],
    vectors: np.ndarray | None = None,
) -> Decisions:
    """Returns a tier's decisions on states that were all asked the same questions."""
    layout = questions.layout
    logits_NP = logits.reshape(len(states), -1).astype(float)
    if not math.isfinite(np.add.reduce(logits_NP, None)):
        number = 1 + np.nonzero(~np.isfinite(layout.sum(logits_NP)))[1][0]
        raise BranchwiseError(f"{tier.name} gave a non-finite answer to question number {number}.")
    p_NP = layout.look_up_scaling(tier.calibration).apply(logits_NP)
    winners_NQ, tops_NQ = layout.find_winners(p_NP)

    warnings = tier.guard.check(states, vectors) if tier.guard else {}
    doubts_NQ = find_doubts(questions, winners_NQ, warnings) if warnings else None
    actions_NQ = layout.default_actions_1Q.repeat(len(states), 0)
    apply_costs(questions, p_NP, doubts_NQ, actions_NQ)

    author = None if tier.threshold is None else tier.name
    notes = [Note(standing.warnings, author) for standing in questions.standings]
    indices_NQ = layout.indices_1Q.repeat(len(states), 0)
    decisions = Decisions(tier.name, p_NP, winners_NQ, tops_NQ, actions_NQ, warnings, notes, indices_NQ)
    if tier.threshold is not None:
        reasons_NQ = (tops_NQ < tier.threshold) * REASONS.index("unsure")
        if doubts_NQ is not None:
            reasons_NQ = np.where(doubts_NQ, doubts_NQ, reasons_NQ)
        reasons_NQ[:, layout.untrained] = REASONS.index("untrained")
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
