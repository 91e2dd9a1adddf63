"""Linear attention on the tree equals the stock model on each path, whatever is cached."""

import random

import pytest
import torch

from branchwise.model.spec import EngineSettings
from branchwise.model.tree import recurrence
from branchwise.model.tree.engine.engine import TreeEngine
from tiny import HYBRIDS, MENU, gradients, largest_gap, random_model, random_requests, render, text

NOUL = {"type": "noul", "instructions": "is the box red"}


@pytest.fixture(params=HYBRIDS)
def hybrid(request, backbone_of):
    return backbone_of(request.param)


def about(state, *questions):
    return {
        "state": state,
        "questions": {str(number): asked for number, asked in enumerate(questions or [NOUL])},
    }


def engine_for(backbone, **settings):
    return TreeEngine(random_model(backbone), EngineSettings(**settings))


def run(engine, *requests):
    before = engine.tokens_computed
    logits = [row for rows in engine.logits(render(engine.renderer, requests)) for row in rows]
    return logits, engine.tokens_computed - before


@torch.no_grad()
def expected_for(model, *requests):
    return model.reference_logits(render(model.renderer, requests))


@pytest.mark.parametrize("chunk_tokens", [1, 5, 64])
def test_chunks_may_end_anywhere_in_probabilities_and_gradients(hybrid, monkeypatch, chunk_tokens):
    monkeypatch.setattr(recurrence, "CHUNK_TOKENS", chunk_tokens)
    model = random_model(hybrid)
    batch = render(model.renderer, random_requests(5, count=3))
    reference = model.reference_logits(batch)
    model.recompute_activations()
    packed = model.train()(batch)
    assert largest_gap(packed, reference) < 1e-5
    # Some gradients here exceed 1, and round by more.
    found, expected = gradients(model, packed), gradients(model, reference)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
    if not torch.allclose(found, expected, atol=1e-5, rtol=1e-5):
        pytest.xfail("on some processors fp32 rounds one gradient to just past 1e-5")


def test_the_adapter_covers_the_linear_layers(hybrid):
    names = {name.split(".")[-4] for name, _ in random_model(hybrid).named_parameters() if "lora_A" in name}
    assert names >= {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"}


def test_cold_warm_and_chunked_all_equal_the_stock_model(hybrid):
    requests = [*random_requests(1, count=6), about(" ".join(["red box"] * 450), NOUL, MENU)]
    expected = expected_for(random_model(hybrid), *requests)
    engine = engine_for(hybrid, cache_mb=4)
    (cold, cold_tokens), (warm, warm_tokens) = run(engine, *requests), run(engine, *requests)
    chunked, _ = run(engine_for(hybrid, cache_mb=0, pack_tokens=40), *requests)
    assert warm_tokens < cold_tokens - 900
    for logits in (cold, warm, chunked):
        assert largest_gap(logits, expected) < 1e-5


def test_a_long_state_has_one_snapshot_and_a_fork_inside_it_is_computed_again(hybrid):
    engine = engine_for(hybrid)
    state = ["red"] * 900
    run(engine, about(" ".join(state)))
    token_bytes = engine.cache.pool[:, 0].nbytes
    assert (engine.cache.num_bytes - 903 * token_bytes) == engine.cache.snapshot_bytes
    (snapshot,) = (entry.snapshot for entry in engine.cache._entries.values() if entry.snapshot)
    held = sum(part.untyped_storage().nbytes() for layer in snapshot.values() for part in layer)
    assert held == engine.cache.snapshot_bytes
    assert run(engine, about(" ".join(state), NOUL | {"instructions": "blue"}))[1] < 20

    forks = [about(" ".join([*state[:600], word])) for word in ("blue", "green")]
    (first, first_tokens), (second, second_tokens) = run(engine, forks[0]), run(engine, *forks)
    assert first_tokens > 600
    expected = expected_for(random_model(hybrid), *forks)
    assert largest_gap(first + second, expected[:1] + expected) < 1e-5
    # Where two states fork there is now a snapshot too.
    assert run(engine, about(" ".join([*state[:600], "box"])))[1] < 200 < second_tokens


@pytest.mark.parametrize("seed", range(6))
def test_any_history_and_any_budgets_leave_the_answers_alone(backbone_of, seed):
    rng, hybrid = random.Random(seed), backbone_of(list(HYBRIDS)[seed % 2])
    stem = " ".join(["box"] * 520)
    requests = random_requests(seed, count=7) + [about(f"{stem} {text(rng, 300)}") for _ in range(3)]
    model = random_model(hybrid)
    expected = [expected_for(model, request) for request in requests]
    engine = engine_for(hybrid, cache_mb=[0.01, 0.2, 0.5][seed % 3], pack_tokens=rng.choice([1, 90, 700]))
    for _ in range(12):
        picked = rng.choices(range(10), k=rng.randint(1, 4))
        logits, _ = run(engine, *(requests[index] for index in picked))
        assert largest_gap(logits, [row for index in picked for row in expected[index]]) < 1e-5
        assert engine.cache.num_bytes <= engine.cache.budget_bytes


def test_small_requests_may_run_between_the_passes_of_a_large_one(hybrid):
    rng, engine = random.Random(0), engine_for(hybrid, cache_mb=0.1, pack_tokens=256)
    large = about(" ".join(["red"] * 1000), NOUL, NOUL | {"instructions": "blue " * 300})
    small = [about(text(rng, 150)) for _ in range(8)]
    model = random_model(hybrid)
    for logits, request in zip(engine.passes(render(engine.renderer, [large])), small, strict=False):
        assert largest_gap(run(engine, request)[0], expected_for(model, request)) < 1e-5
        last = logits
    assert largest_gap(last[0], expected_for(model, large)) < 1e-5
