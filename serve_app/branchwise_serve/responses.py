"""Dividing among some requests the decisions that were made for them together."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from branchwise.contract.answers import Wire
from branchwise.decision.batch import Decisions, write_responses
from branchwise.decision.questions import PreparedQuestions


class Written(NamedTuple):
    """One request's share."""

    responses: list[Wire]
    decisions: Decisions | None = None
    """What they were written from, if they must be joined with another tier's."""


def write_shares(
    questions: PreparedQuestions,
    decisions: Decisions,
    tokens: Sequence[int],
    counts: Sequence[int],
    is_escalated: bool = False,
) -> list[Written]:
    """`counts` has each request's number of states."""
    responses = write_responses(questions, decisions, tokens)
    reasons_NQ = decisions.reasons_NQ
    shares = []
    for start, end in pairwise(accumulate(counts, initial=0)):
        escalates = reasons_NQ is not None and reasons_NQ[start:end].any()
        sliced = _slice(decisions, start, end) if escalates or is_escalated else None
        shares.append(Written(responses[start:end], sliced))
    return shares


def _slice(decisions: Decisions, start: int, end: int) -> Decisions:
    warnings = decisions.state_warnings
    return replace(
        decisions,
        probabilities_NP=decisions.probabilities_NP[start:end],
        winners_NQ=decisions.winners_NQ[start:end],
        tops_NQ=decisions.tops_NQ[start:end],
        actions_NQ=decisions.actions_NQ[start:end],
        state_warnings={row - start: warnings[row] for row in range(start, end) if row in warnings},
        notes=list(decisions.notes),
        note_indices_NQ=decisions.note_indices_NQ[start:end],
        reasons_NQ=None if decisions.reasons_NQ is None else decisions.reasons_NQ[start:end],
    )
