"""Escalation: what one tier leaves to the next, and how the next one's answers join its own.

Whoever runs the tiers, in one process or across an endpoint's pools, only carries each `Referral`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from branchwise.contract.answers import EscalationReason, QuestionWarning, Response, get_probabilities
from branchwise.contract.costs import REVIEW
from branchwise.contract.requests import Request
from branchwise.decision.batch import REASONS, Decisions, Note
from branchwise.decision.decide import apply_costs, find_doubts
from branchwise.decision.questions import PreparedQuestions


@dataclass(frozen=True)
class Referral:
    """Some rows of a batch that leave the same questions to the next tier, for the same reasons."""

    decisions: Decisions
    rows: list[int]
    states: Sequence[Any]
    """Those rows', as the first tier read them."""
    questions: PreparedQuestions
    """Those that are escalated, as the first tier knows them."""
    reasons: dict[int, EscalationReason]
    """By each question's index in the batch."""
    columns: np.ndarray
    """Where their probabilities are in the batch."""

    @property
    def _cells(self) -> tuple[np.ndarray, list[int]]:
        return np.array(self.rows)[:, None], list(self.reasons)

    def halve(self) -> list[Self]:
        halves = slice(len(self.rows) // 2), slice(len(self.rows) // 2, None)
        return [replace(self, rows=self.rows[half], states=self.states[half]) for half in halves]

    def split(self) -> list[Self]:
        """Returns one for each row, since an endpoint takes one state at a time."""
        return [
            replace(self, rows=[row], states=[state])
            for row, state in zip(self.rows, self.states, strict=True)
        ]

    def make_request(self) -> Request:
        (state,) = self.states
        return Request.model_construct(state=state, questions=self.questions.by_id)

    def settle_remotely(self, response: Response) -> None:
        """Does as `settle`, with an endpoint's response to `make_request`."""
        answers = [response.answers[name] for name in self.questions.by_id]
        asked = zip(answers, self.questions.by_id.values(), strict=True)
        p_1P = np.array([[get_probabilities(answer)[name] for answer, one in asked for name in one.outcomes]])
        layout = self.questions.layout
        p_1P /= layout.spread(layout.sum(p_1P))  # it may have rounded them
        actions_1Q = np.array([[answer.x_action for answer in answers]], object)
        notes = [Note(answer.x_warnings, None) for answer in answers]
        winners_1Q, tops_1Q = layout.find_winners(p_1P)
        warnings = {0: response.x_warnings}
        self.settle(
            Decisions(
                response.model, p_1P, winners_1Q, tops_1Q, actions_1Q, warnings, notes, layout.indices_1Q
            )
        )

    def settle(self, theirs: Decisions) -> None:
        """Puts the next tier's answers into the batch. The costs are the version's own, if it has any.

        That tier's guard decides only its own answers' actions: whether it was asked depends on the
        siblings, so its warnings cannot be the state's.
        """
        own = self.decisions
        cells = self._cells
        warnings = {
            number: [*own.state_warnings.get(row, ()), *theirs.state_warnings.get(number, ())]
            for number, row in enumerate(self.rows)
        }
        doubts = find_doubts(self.questions, theirs.winners_NQ, warnings)
        has_action = theirs.actions_NQ != np.array(None)
        actions = np.where(has_action, np.where(doubts, REVIEW, theirs.actions_NQ), own.actions_NQ[cells])
        apply_costs(self.questions, theirs.probabilities_NP, doubts, actions)
        own.actions_NQ[cells] = actions
        own.probabilities_NP[cells[0], self.columns] = theirs.probabilities_NP
        own.winners_NQ[cells] = theirs.winners_NQ
        own.tops_NQ[cells] = theirs.tops_NQ

        notes = []
        for number, reason in enumerate(self.reasons.values()):
            standing = self.questions.standings[number]
            said = list(theirs.notes[number].warnings)
            if standing.policy:
                said = [warning for warning in said if warning.type != "costs_lost"]
            elif not has_action[0, number]:
                said += [warning for warning in standing.warnings if warning.type == "costs_lost"]
            notes.append(Note(said, theirs.model, reason))
        self._close(notes, 0 if theirs.reasons_NQ is None else theirs.reasons_NQ)

    def fall_back(self, cause: str) -> None:
        """Marks the answers that the next tier should have given, and did not."""
        decisions = self.decisions
        message = f"The larger model did not answer, so this is the small one's answer. {cause}"
        failed = QuestionWarning(type="escalation_failed", message=message)
        decisions.actions_NQ[self._cells] = REVIEW
        notes = (decisions.notes[decisions.note_indices_NQ[self.rows[0], index]] for index in self.reasons)
        self._close([note._replace(warnings=[*note.warnings, failed]) for note in notes], 0)

    def _close(self, notes: Sequence[Note], next_reasons: np.ndarray | int) -> None:
        decisions = self.decisions
        assert decisions.reasons_NQ is not None
        decisions.reasons_NQ[self._cells] = next_reasons
        decisions.note_indices_NQ[self._cells] = len(decisions.notes) + np.arange(len(notes))
        decisions.notes += notes


def refer(questions: PreparedQuestions, decisions: Decisions, states: Sequence[Any]) -> Iterator[Referral]:
    """Yields what the next tier must answer."""
    if decisions.reasons_NQ is None:
        return
    alike = defaultdict(list)
    for row in np.flatnonzero(decisions.reasons_NQ.any(1)).tolist():
        codes = tuple(decisions.reasons_NQ[row].tolist())
        alike[codes, decisions.note_indices_NQ[row].tobytes()].append(row)
    for (codes, _), rows in alike.items():
        reasons = {index: reason for index, code in enumerate(codes) if (reason := REASONS[code])}
        columns = np.flatnonzero(questions.layout.spread(np.array([codes])))
        asked = questions.select(list(reasons))
        yield Referral(decisions, rows, [states[row] for row in rows], asked, reasons, columns)
