"""Training is a pure function of the data, the seed and the step."""

import random
from collections import Counter
from itertools import islice, repeat

import numpy as np
import pytest
import torch

from branchwise.contract.records import Record
from branchwise.rows.source import Source
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.data.batches import count_tokens, list_rendered, make_examples
from branchwise_pipelines.train.data.packing import pack_rounds, packs_of_rank
from branchwise_pipelines.train.data.schedule import (
    every_row_in_turn,
    row_order,
    stage_lengths,
    steps,
    with_replay,
)
from branchwise_pipelines.train.worker.loss import StepLoss
from tiny import WORDS, random_model, text


def records(count):
    rng, made = random.Random(0), []
    for _ in range(count):
        questions = {"menu": {"type": "choice", "criteria": dict.fromkeys(WORDS), "label": rng.choice(WORDS)}}
        if rng.random() < 0.5:
            questions["size"] = {"type": "score", "criteria": ["small", "medium", "large"], "label": 2}
        made.append(Record.model_validate({"state": text(rng, 12), "questions": questions}))
    return made


def first_step(size, **settings):
    return next(steps(Train(batch_size=size, **settings), size, every_row_in_turn(size, 0)))


def test_each_epoch_holds_every_row_once_in_a_new_order():
    rows = [
        row
        for step in steps(Train(batch_size=4, epochs=2), 10, every_row_in_turn(10, 0))
        for row in step.rows
    ]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]


def test_a_mixture_keeps_its_shares_in_every_batch_and_reaches_every_row():
    sources, owner = [Source(files="a", share=share) for share in (1, 5, 3)], np.array([0] * 100 + [2] * 6)
    rows = list(islice(row_order(owner, sources, seed=0), 400))
    assert {tuple(np.bincount(owner[rows[n : n + 8]])) for n in range(0, 400, 8)} == {(2, 0, 6)}
    assert Counter(rows) == dict.fromkeys(range(100), 1) | dict.fromkeys(range(100, 106), 50)


@pytest.mark.parametrize(
    ("cap", "lengths"), [(None, [90, 10]), (500, [90, 10]), (20, [18, 2]), (2, [1, 1]), (1, [1, 0])]
)
def test_the_cap_shrinks_every_stage(cap, lengths):
    train = Train(steps=cap, batch_size=10, stages=[{"epochs": 9}, {"objective": "rlcd", "steps": 10}])
    assert stage_lengths(train, 100) == lengths
    assert len(list(steps(train, 100, every_row_in_turn(100, 0)))) == sum(lengths)


def test_the_rate_warms_up_and_decays_and_the_noise_falls():
    plan = list(steps(Train(lr=1.0, warmup=0.2, stages=[{"steps": 5}]), 100, every_row_in_turn(100, 0)))
    assert [step.lr for step in plan] == pytest.approx([0.5, 1.0, 0.75, 0.5, 0.25])
    assert [step.sigma for step in plan] == pytest.approx([0.4, 0.325, 0.25, 0.175, 0.1])


def test_a_shuffled_menu_stays_shared_and_labels_follow_their_options(backbone):
    examples = make_examples(records(8), first_step(8), random_model(backbone).renderer, 0, {})
    (order,) = {tuple(example.record.questions["menu"].criteria) for example in examples}
    assert list(order) != WORDS
    for example, original in zip(examples, records(8), strict=True):
        assert order[example.record.questions["menu"].gold()] == original.questions["menu"].label
        if size := example.record.questions.get("size"):
            assert size.criteria == ["small", "medium", "large"]


@pytest.mark.parametrize("workers", [1, 2, 3, 30])
def test_dealing_loses_no_record_and_keeps_the_budget(backbone, workers):
    examples = make_examples(records(24), first_step(24), random_model(backbone).renderer, 0, {})
    rounds = pack_rounds(examples, workers, pack_tokens=150)
    shares = [list(packs_of_rank(rounds, rank)) for rank in range(workers)]
    assert {len(share) for share in shares} == {len(rounds)}
    packs = [pack for share in shares for pack, counts in share if counts]
    assert Counter(example.row for pack in packs for example in pack) == Counter(range(24))
    assert max(count_tokens(pack) for pack in packs) <= 150


@pytest.mark.parametrize("seed", range(5))
def test_each_round_has_packs_of_near_equal_cost(backbone, seed):
    rng, question = random.Random(seed), {"type": "noul", "instructions": "red", "label": True}
    uneven = [Record(state=text(rng, 300), questions={"q": question}) for _ in range(40)]
    examples = make_examples(uneven, first_step(40), random_model(backbone).renderer, 0, {})
    for packs in pack_rounds(examples, 4, pack_tokens=1000):
        costs = [count_tokens(pack) for pack in packs]
        assert len(costs) == 4
        assert min(costs) > 0.88 * max(costs)


@pytest.mark.parametrize("objective", ["cross_entropy", "ranked", "rlcd", "paired"])
def test_the_gradient_does_not_depend_on_the_packing(backbone, objective):
    model, step = random_model(backbone), first_step(12, objective=objective, permutation_weight=1)
    examples = make_examples(records(12), step, model.renderer, 0, {})
    loss_of = StepLoss(step, examples, seed=0, reward_scale=0.5, anchors={})

    def gradient(workers, pack_tokens):
        model.zero_grad()
        for pack in (pack for packs in pack_rounds(examples, workers, pack_tokens) for pack in packs):
            (loss_of(model(list_rendered(pack)), pack).loss / 12).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    torch.testing.assert_close(gradient(3, 100), gradient(1, 10_000), atol=1e-4, rtol=1e-4)


def test_replay_fills_its_share_of_every_batch():
    rows = list(islice(with_replay(repeat("new"), repeat("old"), 0.25), 80))
    assert {rows[start : start + 8].count("old") for start in range(0, 80, 8)} == {2}


@pytest.mark.parametrize(("decay", "rates"), [("cosine", [1, 0.75, 0.25]), ("none", [1, 1, 1])])
def test_the_head_has_a_rate_of_its_own_on_the_same_schedule(decay, rates):
    train = Train(lr=1.0, head_lr=3.0, decay=decay, stages=[{"steps": 3}])
    plan = list(steps(train, 100, every_row_in_turn(100, 0)))
    assert [step.lr for step in plan] == pytest.approx(rates)
    assert [step.head_lr / 3 for step in plan] == pytest.approx(rates)


def test_a_stage_validates_at_its_interval_and_at_its_end():
    train = Train(validate_every=3, stages=[{"steps": 7}, {"steps": 4}])
    plan = steps(train, 100, every_row_in_turn(100, 0))
    assert [step.number for step in plan if step.validates] == [3, 6, 7, 10, 11]


@pytest.mark.parametrize(("patience", "held_out", "interval"), [(None, 26, 20), (3, 26, 5), (3, 9999, 32)])
def test_the_default_interval_leaves_patience_room_to_act(patience, held_out, interval):
    train = Train(batch_size=16, patience=patience, stages=[{"steps": 100}])
    plan = steps(train, 1000, every_row_in_turn(1000, 0), held_out)
    assert next(step.number for step in plan if step.validates) == interval


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({"sigma_start": 0.3, "paired_draws": 32}, ["sigma_start"]),
        ({"sigma_start": 0.3, "stages": [{}, {"objective": "rlcd"}]}, []),
        ({"stages": [{"anchor_weight": 1}, {"objective": "feedback"}]}, ["anchor_weight"]),
    ],
)
def test_a_key_that_no_stages_objective_reads_is_found(settings, idle):
    assert list(Train(**settings).idle_keys()) == idle
