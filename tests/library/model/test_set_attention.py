"""Leaves with set attention: options affect each other, and their order cannot."""

from itertools import permutations

import pytest
import torch

from branchwise.model.tree.engine.engine import TreeEngine
from tiny import largest_gap, random_model, random_requests, render


@pytest.fixture
def model(backbone):
    model = random_model(backbone, choice="leaf")
    model.head.add_set_attention()
    torch.nn.init.normal_(model.head.set_attention.shift.weight)
    return model


def logits(model, *options):
    request = {"state": "a box", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(options)}}}
    return dict(zip(options, model(render(model.renderer, [request]))[0].tolist(), strict=True))


def test_it_starts_at_zero(backbone):
    model = random_model(backbone, choice="leaf")
    before = logits(model, "red", "green", "blue")
    model.head.add_set_attention()
    assert logits(model, "red", "green", "blue") == before


def test_order_changes_nothing(model):
    first, *others = (logits(model, *order) for order in permutations(["red", "green", "blue"]))
    assert all(other == pytest.approx(first, abs=1e-5) for other in others)


def test_a_third_option_moves_the_odds_of_two_only_with_it(model):
    def shift():
        one, other = logits(model, "red", "green", "blue"), logits(model, "red", "green", "box")
        return abs((one["red"] - one["green"]) - (other["red"] - other["green"]))

    assert shift() > 1e-3
    model.head.set_attention = None
    assert shift() < 1e-5


def test_packed_questions_stay_apart_in_training_and_in_the_engine(model):
    rendered = render(model.renderer, random_requests(3))
    expected = model.reference_logits(rendered)
    assert largest_gap(model(rendered), expected) < 1e-5
    assert largest_gap([row for rows in TreeEngine(model).logits(rendered) for row in rows], expected) < 1e-5
