"""Stored checkpoints were trained on these tokens, and give these logits."""

import pytest

from branchwise.model.tree.engine.engine import TreeEngine
from branchwise.model.tree.reference import flatten
from branchwise.model.tree.render import list_questions
from pinning import pinned
from tiny import FAMILIES, HYBRIDS, random_model, random_requests, render
from toy_task import QUESTIONS

LAYOUTS = {
    "default": {},
    "schema first": {"schema_first_from": 2, "score": "pointer", "noul": "pointer"},
    "leaves": {"choice": "leaf"},
}
STATES = ["the red box", ["the box", {"size": "large"}]]


def test_the_tokens_and_read_positions_of_each_layout(backbone):
    requests = [{"state": state, "questions": QUESTIONS} for state in STATES]
    paths = {}
    for name, layout in LAYOUTS.items():
        questions = list_questions(render(random_model(backbone, **layout).renderer, requests))
        paths[name] = [list(flatten(path)) for question in questions for path in question.paths]
    assert paths == pinned("tokens", paths)


def test_the_logits_of_each_architecture(backbone_of):
    logits = {}
    for name in FAMILIES:
        if name in HYBRIDS:  # the pins are of a release that refused them
            continue
        engine = TreeEngine(random_model(backbone_of(name)))
        answers = engine.logits(render(engine.renderer, random_requests(0)))
        logits[name] = [round(logit, 5) for rows in answers for row in rows for logit in row.tolist()]
    for name, expected in pinned("logits", logits).items():
        assert logits[name] == pytest.approx(expected, abs=1e-3)
