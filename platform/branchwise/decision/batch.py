"""A batch of decisions, as arrays, and the responses that are written from them at the edge.

Shapes: N states, Q questions, P the outcomes of all the questions, end to end.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np

from branchwise.contract.answers import EscalationReason, QuestionWarning, StateWarning, Wire
from branchwise.contract.requests import Score
from branchwise.decision.questions import PreparedQuestions

REASONS: tuple[EscalationReason | None, ...] = (None, *get_args(EscalationReason))


class Note(NamedTuple):
    """What an answer says of itself. Many answers share one."""

    warnings: Sequence[QuestionWarning]
    model: str | None
    """Who gave it, where a version has several tiers."""
    escalated: EscalationReason | None = None


@dataclass
class Decisions:
    """The answers to the same questions about some states."""

    model: str
    probabilities_NP: np.ndarray
    winners_NQ: np.ndarray
    """The position of each top answer among its question's. A tie goes to the first."""
    tops_NQ: np.ndarray
    actions_NQ: np.ndarray
    """Each is an action's name, or None."""
    state_warnings: dict[int, list[StateWarning]]
    """By row. Most rows have none."""
    notes: list[Note]
    note_indices_NQ: np.ndarray
    reasons_NQ: np.ndarray | None = None
    """Why the next tier should answer, as an index of `REASONS`. None if it need answer nothing."""


def restore_names(questions: PreparedQuestions, decisions: Decisions) -> tuple[PreparedQuestions, Decisions]:
    """Returns both over the caller's own menus. Of names that were merged, all but the first get nothing."""
    if not questions.translations:
        return questions, decisions
    asked = questions.as_asked
    winners_NQ = decisions.winners_NQ.copy()
    actions_NQ = decisions.actions_NQ.copy()
    columns = []
    for index, (name, question) in enumerate(asked.by_id.items()):
        positions = np.arange(len(question.outcomes))
        if translation := questions.translations.get(name):
            names = {option: group[0] for option, group in translation.groups.items()}
            positions = np.array(list(map(question.outcomes.index, names.values())))
            winners_NQ[:, index] = positions[winners_NQ[:, index]]
            actions_NQ[:, index] = [names.get(action, action) for action in actions_NQ[:, index]]
        columns.append(asked.layout.starts_Q[index] + positions)
    p_NP = np.zeros((len(winners_NQ), len(asked.layout.levels_P)))
    p_NP[:, np.concatenate(columns)] = decisions.probabilities_NP
    return asked, replace(decisions, probabilities_NP=p_NP, winners_NQ=winners_NQ, actions_NQ=actions_NQ)


def measure_answers(questions: PreparedQuestions, decisions: Decisions) -> tuple[np.ndarray, np.ndarray]:
    """Returns each answer's confidence, and its mean level, which only a Score has. Both are (N, Q).

    A Choice's confidence is how far its top probability has come from uniform towards 1. A Score's is 1
    minus the spread about its top level, relative to a uniform answer's about the middle.
    """
    layout = questions.layout
    spreads_NQ = 1 - decisions.tops_NQ
    means_NQ = spreads_NQ
    if layout.is_score_Q is not None:
        p_NP = decisions.probabilities_NP
        distances_NP = np.abs(layout.levels_P - layout.spread(decisions.winners_NQ))
        spreads_NQ = np.where(layout.is_score_Q, layout.sum(p_NP * distances_NP), spreads_NQ)
        means_NQ = layout.sum(p_NP * layout.levels_P)
    return np.maximum(1 - spreads_NQ / layout.uniform_spreads_Q, 0), means_NQ


def write_answers(questions: PreparedQuestions, decisions: Decisions) -> list[dict[str, Wire]]:
    """Returns each state's answers by id, with the keys of `Answer` in their order."""
    questions, decisions = restore_names(questions, decisions)
    confidences_NQ, means_NQ = measure_answers(questions, decisions)
    by_question = (decisions.winners_NQ, confidences_NQ, means_NQ, decisions.actions_NQ)
    arrays = (decisions.probabilities_NP, *by_question, decisions.note_indices_NQ)
    asked = list(zip(questions.by_id.items(), questions.standings, questions.layout.spans, strict=True))
    written = []
    for chances, winners, confidences, means, actions, notes in zip(
        *(a.tolist() for a in arrays), strict=True
    ):
        answers = {}
        for index, ((name, question), standing, span) in enumerate(asked):
            answer: Wire = {"type": question.type}
            outcomes = standing.outcomes
            if question.type == "noul":
                answer["noul"] = chances[span.start + 1]
            else:
                answer[question.type] = means[index] if question.type == "score" else outcomes[winners[index]]
                answer["confidence"] = confidences[index]
                answer["probabilities"] = dict(zip(outcomes, chances[span], strict=True))
            if isinstance(question, Score):
                levels = (level if isinstance(level, str) else deepcopy(level) for level in question.criteria)
                answer["legend"] = dict(zip(outcomes, levels, strict=True))
            if actions[index] is not None:
                answer["x_action"] = actions[index]
            warnings, model, reason = decisions.notes[notes[index]]
            if warnings:
                answer["x_warnings"] = [dict(vars(warning)) for warning in warnings]
            if model:
                answer["x_model"] = model
            if reason:
                answer["x_escalated"] = reason
            answers[name] = answer
        written.append(answers)
    return written


def write_responses(questions: PreparedQuestions, decisions: Decisions, tokens: Sequence[int]) -> list[Wire]:
    """Returns each state's response, with the keys of `Response`. `tokens` are the requests' input tokens."""
    responses: list[Wire] = [
        {"model": decisions.model, "answers": answers, "usage": {"input_tokens": count, "output_tokens": 0}}
        for answers, count in zip(write_answers(questions, decisions), tokens, strict=True)
    ]
    for row, warnings in decisions.state_warnings.items():
        responses[row]["x_warnings"] = [dict(vars(warning)) for warning in warnings]
    return responses
