"""Linear attention on the tree equals the stock model on each path, whatever is cached."""

import random

import pytest
import torch
from transformers import AutoConfig

from branchwise.model.rendering import Batch
from branchwise.model.spec import EngineSettings
from branchwise.model.tree import chunks
from branchwise.model.tree.architectures import compute_shape
from branchwise.model.tree.engine.cache import PrefixCache
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise.model.tree.engine.shared import working_tokens
from branchwise.model.tree.family import TreeFamily
from tiny import HYBRIDS, MENU, WORDS, gradients, largest_gap, random_model, random_requests, render, text

NOUL = {"type": "noul", "instructions": "is the box red"}


@pytest.fixture(params=HYBRIDS)
def hybrid(request, backbone_of):
    return backbone_of(request.param)


def about(state, *questions):
    return {
        "state": state,
        "questions": {str(number): asked for number, asked in enumerate(questions or [NOUL])},
    }


def make_engine(backbone, **settings):
    return TreeEngine(random_model(backbone), EngineSettings(**settings))


def run(engine, *requests):
    before = engine.tokens_computed
    logits = [row for rows in engine.logits(render(engine.renderer, requests)) for row in rows]
    return logits, engine.tokens_computed - before


@torch.no_grad()
def compute_expected(model, *requests):
    return model.reference_logits(render(model.renderer, requests))


@pytest.mark.parametrize("chunk_tokens", [1, 5, 64])
def test_chunks_may_end_anywhere_in_probabilities_and_gradients(hybrid, monkeypatch, chunk_tokens):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", chunk_tokens)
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
    expected = compute_expected(random_model(hybrid), *requests)
    engine = make_engine(hybrid, cache_mb=4)
    (cold, cold_tokens), (warm, warm_tokens) = run(engine, *requests), run(engine, *requests)
    chunked, _ = run(make_engine(hybrid, cache_mb=0, pack_tokens=40), *requests)
    assert warm_tokens < cold_tokens - 900
    for logits in (cold, warm, chunked):
        assert largest_gap(logits, expected) < 1e-5


def test_a_long_state_has_one_snapshot_and_a_fork_inside_it_is_computed_again(hybrid):
    engine = make_engine(hybrid)
    state = ["red"] * 900
    run(engine, about(" ".join(state)))
    token_bytes = engine.cache.pool[:, 0].nbytes
    assert (engine.cache.num_bytes - 903 * token_bytes) == engine.cache.snapshot_bytes
    pool = engine.cache.snapshots
    assert len(pool.free) == pool.capacity - 1
    held = sum(part[1].nbytes for number in pool.shape.layers for part in pool.get_layer(number))
    assert held == engine.cache.snapshot_bytes
    assert run(engine, about(" ".join(state), NOUL | {"instructions": "blue"}))[1] < 20

    forks = [about(" ".join([*state[:600], word])) for word in ("blue", "green")]
    (first, first_tokens), (second, second_tokens) = run(engine, forks[0]), run(engine, *forks)
    assert first_tokens > 600
    expected = compute_expected(random_model(hybrid), *forks)
    assert largest_gap(first + second, expected[:1] + expected) < 1e-5
    # Where two states fork there is now a snapshot too.
    assert run(engine, about(" ".join([*state[:600], "box"])))[1] < 200 < second_tokens


@pytest.mark.parametrize("seed", range(6))
def test_any_history_and_any_budgets_leave_the_answers_alone(backbone_of, seed):
    rng, hybrid = random.Random(seed), backbone_of(list(HYBRIDS)[seed % 2])
    stem = " ".join(["box"] * 520)
    requests = random_requests(seed, count=7) + [about(f"{stem} {text(rng, 300)}") for _ in range(3)]
    model = random_model(hybrid)
    expected = [compute_expected(model, request) for request in requests]
    engine = make_engine(hybrid, cache_mb=[0.01, 0.2, 0.5][seed % 3], pack_tokens=rng.choice([1, 90, 700]))
    for _ in range(12):
        picked = rng.choices(range(10), k=rng.randint(1, 4))
        logits, _ = run(engine, *(requests[index] for index in picked))
        assert largest_gap(logits, [row for index in picked for row in expected[index]]) < 1e-5
        assert engine.cache.num_bytes <= engine.cache.budget_bytes


def test_small_requests_may_run_between_the_passes_of_a_large_one(hybrid):
    rng, engine = random.Random(0), make_engine(hybrid, cache_mb=0.1, pack_tokens=256)
    large = about(" ".join(["red"] * 1000), NOUL, NOUL | {"instructions": "blue " * 300})
    small = [about(text(rng, 150)) for _ in range(8)]
    model = random_model(hybrid)
    for logits, request in zip(engine.passes(render(engine.renderer, [large])), small, strict=False):
        assert largest_gap(run(engine, request)[0], compute_expected(model, request)) < 1e-5
        last = logits
    assert largest_gap(last[0], compute_expected(model, large)) < 1e-5


def test_a_request_with_more_open_forks_than_slots_grows_the_pool(hybrid):
    state = [f"{word} box" for word in WORDS[:12]]
    requests = [about(state[:count]) for count in range(12, 0, -1)]
    engine = make_engine(hybrid, cache_mb=0, pack_tokens=16)
    before = engine.cache.snapshots.capacity
    *_, logits = engine.passes(render(engine.renderer, requests))
    assert (
        largest_gap(
            [row for rows in logits for row in rows], compute_expected(random_model(hybrid), *requests)
        )
        < 1e-5
    )
    assert len(engine.cache.snapshots.free) == engine.cache.snapshots.capacity > before


def test_on_a_gpu_both_pools_together_stay_within_the_budget_and_the_estimate():
    config = AutoConfig.for_model("qwen3_5_text", hidden_size=2560, intermediate_size=9216)
    shape, budget, working = compute_shape(config), 4096 * 2**20, working_tokens(8192, 2048)
    cache = PrefixCache((8, 8, 256), torch.bfloat16, torch.device("meta"), budget, working, shape.snapshot)
    held = cache.pool.nbytes + (1 + cache.snapshots.capacity) * shape.snapshot.num_bytes
    assert cache.max_snapshots > 50
    assert budget < held < 1.15 * budget
    assert held < TreeFamily().gpu_cache_bytes(shape, 2, 8192, EngineSettings())


def test_a_full_pool_evicts_whole_paths_and_keeps_room_for_a_long_request(hybrid, monkeypatch):
    monkeypatch.setattr("branchwise.model.tree.engine.cache.MAX_SNAPSHOTS", 4)
    engine = make_engine(hybrid, pack_tokens=256)
    capacity = engine.cache.snapshots.capacity
    requests = [about(" ".join([word] * 100)) for word in WORDS[:10]]
    for request in requests:
        run(engine, request)
    costs = [Batch([each], engine.cache).tokens for each in render(engine.renderer, requests)]
    assert [cost > 100 for cost in costs] == [True] * 6 + [False] * 4
    both = [*requests, about(" ".join(["box"] * 900))]
    assert largest_gap(run(engine, *both)[0], compute_expected(random_model(hybrid), *both)) < 1e-5
    assert engine.cache.snapshots.capacity == capacity
