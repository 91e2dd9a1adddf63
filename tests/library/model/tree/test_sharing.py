"""Adapters on one backbone and one cache, and a large request paused between its passes."""

import random

import pytest
import torch

from branchwise.model.spec import EngineSettings
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise.model.tree.engine.shared import merged_backbone
from tiny import (
    FAMILIES,
    largest_gap,
    random_model,
    random_question,
    random_requests,
    render,
    text,
)


def version(backbone, seed):
    model = random_model(backbone)
    torch.manual_seed(seed)
    for parameter in model.adapter():
        parameter.data.normal_(std=0.08)
    if not seed:
        model.backbone = model.backbone.unload()
    return model


def answers(engine, requests):
    return [row for rows in engine.logits(render(engine.renderer, requests)) for row in rows]


@torch.no_grad()
def expected(model, requests):
    return model.reference_logits(render(model.renderer, requests))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_adapter_gives_its_own_answers_whichever_is_merged(backbone_of, family):
    backbone, requests, seeds = backbone_of(family), random_requests(3), (1, 2, 0)
    wanted = [expected(version(backbone, seed), requests) for seed in seeds]
    assert largest_gap(wanted[0], wanted[1]) > 1e-2
    first = TreeEngine(version(backbone, 1))
    engines = [first, *(TreeEngine(version(backbone, seed), shared=first.shared) for seed in seeds[1:])]
    for merged, seed in zip(engines, seeds, strict=True):
        first.shared.merge(merged.adapter, merged_backbone(version(backbone, seed)))
        first.cache.clear()
        for engine, own in zip(engines, wanted, strict=True):
            assert largest_gap(answers(engine, requests), own) < 1e-5


@pytest.mark.parametrize("cache_mb", [0, 0.3, 100])
def test_small_requests_between_a_large_ones_passes_change_no_answer(backbone_of, cache_mb):
    backbone, rng = backbone_of("llama"), random.Random(0)
    model, other = version(backbone, 1), version(backbone, 2)
    model.spec.limits.path_tokens = 1600
    large = {"state": "red box " * 700, "questions": {str(n): random_question(rng) for n in range(30)}}
    small = [{"state": text(rng, 150), "questions": {"q": random_question(rng)}} for _ in range(4)]
    wanted = expected(model, [large]), expected(other, small)
    engine = TreeEngine(model, settings := EngineSettings(cache_mb=cache_mb, pack_tokens=300))
    beside = TreeEngine(other, settings, engine.shared)
    for number, logits in enumerate(engine.passes(render(engine.renderer, [large]))):  # noqa: B007
        assert largest_gap(answers(beside, [small[number % 4]]), [wanted[1][number % 4]]) < 1e-5
    assert number > 5
    assert largest_gap(logits[0], wanted[0]) < 1e-5

    engine.cache.clear()
    next(abandoned := engine.passes(render(engine.renderer, [large])))
    abandoned.close()
    assert not engine.cache.held
    assert engine.cache.num_bytes <= engine.cache.budget_bytes


def test_in_bf16_an_update_too_small_for_the_weights_still_moves_the_answers(backbone):
    """And a canary gives the answers that the gate measured, whichever version it is served beside."""

    def with_update(scale):
        model = random_model(backbone, dtype=torch.bfloat16)
        for layer in model.backbone.layers:
            for linear in (module for module in layer.modules() if hasattr(module, "lora_B")):
                # Beside 1, bf16 steps by at least 1/256, and every update here is under half of that.
                linear.base_layer.weight.data = linear.base_layer.weight.sign()
                linear.lora_A.default.weight.data = linear.lora_A.default.weight.sign()
                linear.lora_B.default.weight.data = linear.lora_B.default.weight.sign() * scale
        return model

    requests, holder = random_requests(3), TreeEngine(with_update(0))
    alone, beside = TreeEngine(with_update(2e-4)), TreeEngine(with_update(2e-4), shared=holder.shared)
    assert largest_gap(answers(alone, requests), answers(holder, requests)) > 1e-3
    alone.cache.clear()
    assert largest_gap(answers(alone, requests), answers(beside, requests)) == 0
