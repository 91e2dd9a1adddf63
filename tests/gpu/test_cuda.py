"""`make test-gpu`: what only a CUDA device can run. It needs no network and no Ray."""

import random

import pytest
import torch

from branchwise.locate import locate
from branchwise.model.engine import Engine
from branchwise.model.reference import reference_logits
from branchwise.model.spec import EngineSettings
from shapes import save_shape
from tiny import FAMILIES, gradients, largest_gap, questions_of, random_model, random_requests, render
from workloads import cold

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


def worst_gap_cold_and_warm(engine, model, requests):
    rendered = render(model.renderer, requests)
    with torch.no_grad():
        expected = reference_logits(model.cuda(), questions_of(rendered))
    together = [[row for rows in engine.logits(rendered) for row in rows] for _ in ("cold", "warm")]
    # One at a time, passes are small enough to replay graphs, each with new content.
    alone = [row for request in rendered for row in engine.logits([request])[0]]
    return max(largest_gap(logits, expected) for logits in (*together, alone))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_equals_the_reference_in_fp32(backbone_of, family):
    backbone = backbone_of(family)
    engine = Engine(random_model(backbone), EngineSettings(cache_mb=64, pack_tokens=384))
    engine.warm_up()
    assert worst_gap_cold_and_warm(engine, random_model(backbone), random_requests(1, count=8)) < 1e-5
    assert engine.shared.runner(engine.adapter)._graphs


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_flex_attention_equals_the_reference_in_gradients(backbone_of, family):
    model = random_model(backbone_of(family)).cuda()
    questions = questions_of(render(model.renderer, random_requests(0)))
    expected = gradients(model, reference_logits(model, questions))
    torch.testing.assert_close(gradients(model, model(questions)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", ["0.6B", "4B"])
def test_real_shapes_in_bf16_stay_near_the_fp32_reference(tmp_path, shape):
    found, rng = locate(f"base:{save_shape(shape, tmp_path)}"), random.Random(0)
    requests = cold(40, 6, 4)(rng) + cold(2500, 3)(rng)
    assert worst_gap_cold_and_warm(found.engine(), found.load("fp32"), requests) < 0.03
