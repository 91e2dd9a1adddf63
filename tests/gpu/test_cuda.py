"""`make test-gpu`: what only a CUDA device can run. It needs no network and no Ray cluster."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from branchwise.lifecycle.resolve import fetch_model
from branchwise.model.family import family_of
from branchwise.model.spec import EngineSettings
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise.model.tree.engine.shared import merged_backbone
from branchwise.quality.checks.suite import engine_for_checks, run_checks
from shapes import save_shape
from tiny import (
    ENCODERS,
    FAMILIES,
    gradients,
    largest_gap,
    random_encoder,
    random_model,
    random_requests,
    render,
    save_backbone,
)
from workloads import cold
from zero_3 import export_gap

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
# The largest gap in probabilities, and in gradients as a share of their norm.
PRECISIONS = {"fp32": (torch.float32, 1e-4), "bf16": (torch.bfloat16, 0.05)}


def worst_gap_cold_and_warm(engine, model, requests):
    rendered = render(model.renderer, requests)
    with torch.no_grad():
        expected = model.cuda().reference_logits(rendered)
    together = [[row for rows in engine.logits(rendered) for row in rows] for _ in ("cold", "warm")]
    # One at a time, passes are small enough to replay graphs, each with new content.
    alone = [row for request in rendered for row in engine.logits([request])[0]]
    return max(largest_gap(logits, expected) for logits in (*together, alone))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_equals_the_reference_in_fp32(backbone_of, family):
    backbone = backbone_of(family)
    engine = TreeEngine(random_model(backbone), EngineSettings(cache_mb=64, pack_tokens=384))
    engine.warm_up()
    assert worst_gap_cold_and_warm(engine, random_model(backbone), random_requests(1, count=8)) < 1e-5
    assert engine.shared.runner(engine.adapter)._graphs


@pytest.mark.parametrize("layout", ["apart", "joint"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_equals_the_reference_in_answers_and_gradients(backbone_of, kind, layout):
    served = random_encoder(backbone_of(kind), layout)
    engine = family_of(served.spec).engine(served, EngineSettings(pack_tokens=384))
    model = random_encoder(backbone_of(kind), layout)
    assert worst_gap_cold_and_warm(engine, model, random_requests(1, count=8)) < 1e-4
    batch = render(model.renderer, random_requests(0))
    expected = gradients(model, model.reference_logits(batch))
    torch.testing.assert_close(gradients(model, model(batch)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_flex_attention_equals_the_reference_in_gradients(backbone_of, family):
    model = random_model(backbone_of(family)).cuda()
    batch = render(model.renderer, random_requests(0))
    expected = gradients(model, model.reference_logits(batch))
    torch.testing.assert_close(gradients(model, model(batch)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", ["0.6B", "4B"])
def test_real_shapes_in_bf16_stay_near_the_fp32_reference(tmp_path, shape):
    if shape == "4B" and torch.cuda.mem_get_info()[1] < 38 * 2**30:
        pytest.skip("the engine and the fp32 reference need a 40 GB card")
    found, rng = fetch_model(f"base:{save_shape(shape, tmp_path)}"), random.Random(0)
    requests = cold(40, 6, 4)(rng) + cold(2500, 3)(rng)
    assert worst_gap_cold_and_warm(found.engine(), found.load("fp32"), requests) < 0.03


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("head_width", [128, 256])
def test_wide_heads_serve_and_learn_in_both_precisions(tmp_path, head_width, precision):
    backbone, (dtype, most) = save_backbone(tmp_path, "qwen3", head_dim=head_width), PRECISIONS[precision]
    engine = TreeEngine(random_model(backbone, dtype=dtype), EngineSettings(cache_mb=64, pack_tokens=384))
    engine.warm_up()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert worst_gap_cold_and_warm(engine, random_model(backbone), random_requests(1, count=8)) < most

    exact, model = random_model(backbone).cuda(), random_model(backbone, dtype=dtype).cuda()
    batch = render(model.renderer, random_requests(0))
    expected = gradients(exact, exact.reference_logits(batch))
    assert (gradients(model, model(batch)) - expected).norm() < 2 * most * expected.norm()


@pytest.mark.parametrize("head_width", [128, 256])
def test_the_checks_pass_with_wide_heads(tmp_path, head_width):
    model = random_model(save_backbone(tmp_path, "qwen3", head_dim=head_width))
    checks = run_checks(engine_for_checks(model, []))
    assert [checks[name]["passed"] for name in ("isolation", "packed", "forgery")] == [True] * 3


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_zero_3_validates_and_exports(tmp_path, tune):
    for needed in ("deepspeed", "ray"):
        pytest.importorskip(needed)
    workers = min(2, torch.cuda.device_count())
    assert export_gap(tmp_path, tune, "bf16", workers, head_dim=128) < 0.05


@pytest.mark.parametrize("precision", PRECISIONS)
def test_answers_hold_at_every_step_of_a_rollouts_merge(tmp_path, precision):
    backbone, (dtype, most) = save_backbone(tmp_path, "qwen3", head_dim=128), PRECISIONS[precision]

    def newer(dtype):
        model = random_model(backbone, dtype=dtype)
        for parameter in model.adapter():
            parameter.data = parameter.data.flip(0)
        return model

    settings, gaps = EngineSettings(cache_mb=0, pack_tokens=384), []
    old = TreeEngine(random_model(backbone, dtype=dtype), settings)
    new = TreeEngine(newer(dtype), settings, old.shared)
    with ThreadPoolExecutor(1) as model_thread:

        def answer():
            gaps.append(worst_gap_cold_and_warm(new, newer(torch.float32), random_requests(1)))

        def between_passes(work, *arguments):
            result = model_thread.submit(work, *arguments).result()
            model_thread.submit(answer).result()
            return result

        old.warm_up()
        if new.shared.merges:
            new.shared.merge(new.adapter, merged_backbone(newer(dtype)), between_passes)
        new.warm_up(between_passes)
    assert max(gaps) < most
    assert new.shared.runner(new.adapter)._graphs
