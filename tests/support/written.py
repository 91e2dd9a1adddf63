"""Decisions and answers with chosen probabilities, for tests that need no model."""

from types import SimpleNamespace

import numpy as np

from branchwise.contract.requests import content_json
from branchwise.decision.batch import Decisions, Note, write_answers, write_responses
from branchwise.decision.layout import Standing
from branchwise.decision.questions import PreparedQuestions

KNOWS_NOTHING = SimpleNamespace(
    standing=lambda q, _: Standing(None, [], q, q.outcomes), out_of_scope=(), taxonomy=None
)


def decided(questions, probabilities=None, model="m"):
    """Every answer is as likely as the next, unless `probabilities` has them all, end to end."""
    prepared = PreparedQuestions(KNOWS_NOTHING, tuple((n, content_json(q)) for n, q in questions.items()))
    layout = prepared.layout
    p = np.array([probabilities], float) if probabilities else layout.spread(1 / layout.counts_Q[None])
    actions, notes = layout.default_actions_1Q, [Note([], None)] * len(questions)
    return prepared, Decisions(model, p, *layout.find_winners(p), actions, {}, notes, layout.indices_1Q)


def answer(question, probabilities):
    return write_answers(*decided({"q": question}, probabilities))[0]["q"]


def response(questions, probabilities=None, model="m"):
    return write_responses(*decided(questions, probabilities, model), [1])[0]
