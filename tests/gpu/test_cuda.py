"""`make test-gpu`: what only a CUDA device can run. It needs no network, Ray, MLflow or DeepSpeed.

Compiling kernels takes most of the time, so tiny backbones share them by having real ones' heads.
"""

import gc
import logging
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from branchwise.model.family import get_family
from branchwise.model.spec import EngineSettings
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise.model.tree.engine.shared import merged_backbone
from branchwise.quality.checks.suite import engine_for_checks, run_checks
from shapes import save_shape
from tiny import (
    ENCODERS,
    FAMILIES,
    MENU,
    gradients,
    largest_gap,
    random_encoder,
    random_model,
    random_requests,
    render,
    save_backbone,
    save_encoder,
    text,
)
from workloads import cold
from zero_3 import export_gap

pytestmark = pytest.mark.gpu

# The largest gap in probabilities. Gradients may differ by twice that share of their norm.
PRECISIONS = {"fp32": (torch.float32, 1e-4), "bf16": (torch.bfloat16, 0.05)}
# The heads of Qwen3-0.6B, and of Qwen3.5.
WIDE_HEADS = {
    "qwen3": {"head_dim": 128},
    "qwen3_5_text": {
        "head_dim": 256,
        "num_attention_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
NARROW = {"vocab_size": 1024, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
SMALL = EngineSettings(cache_mb=64, pack_tokens=384)


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    """A graph or a kernel that fails its own check is replaced by the plain path, which would pass here."""
    yield
    records = [record for record in caplog.get_records("call") if record.name.startswith("branchwise.model")]
    assert [record.getMessage() for record in records if record.levelno >= logging.WARNING] == []


@torch.no_grad()
def expected_logits(exact, requests):
    return exact.reference_logits(render(exact.renderer, requests))


def expected_gradients(exact, requests):
    return gradients(exact, exact.reference_logits(render(exact.renderer, requests)))


def worst_gap(engine, requests, expected):
    """Together and alone, each with an empty cache and then a full one."""
    rendered = render(engine.renderer, requests)
    gaps = []
    # Alone, passes are small enough to replay graphs, each with new content.
    for groups in ([rendered], [[request] for request in rendered]):
        engine.clear_cache()
        for _ in ("cold", "warm"):
            logits = [row for group in groups for rows in engine.logits(group) for row in rows]
            gaps.append(largest_gap(logits, expected))
    return float(torch.tensor(gaps).max())  # Python's would pass over a NaN


def gradient_gap(model, requests, expected):
    """As a share of the expected gradient's norm."""
    found = gradients(model, model(render(model.renderer, requests)))
    return float((found - expected).norm() / expected.norm())


def limits_in_bf16(rounded, asked, logits, trained, gradient):
    """The largest gaps in probabilities and in gradients: twice those of transformers' own bf16.

    No fixed limit would do, since 32 random layers of a hybrid magnify rounding six times more than Qwen3's.
    """
    in_answers = largest_gap(expected_logits(rounded, asked), logits)
    in_gradients = float((expected_gradients(rounded, trained) - gradient).norm() / gradient.norm())
    return min(2 * in_answers + 0.01, 0.25), min(2 * in_gradients + 0.01, 0.6)


def assert_replays_graphs(engine):
    """A hybrid's graphs need its Triton kernels."""
    is_hybrid = isinstance(engine, TreeEngine) and engine.shared.conv_width
    assert engine.num_graphs or (is_hybrid and not engine.compute.is_gpu)


@pytest.mark.parametrize(("shape", "stand_in"), [("Qwen3.5-4B", "tiny-hybrid"), ("Qwen3-0.6B", "tiny")])
def test_a_real_shape_in_bf16_stays_near_fp32_in_answers_and_gradients(tmp_path, device, shape, stand_in):
    if device == "cpu":
        backbone = save_shape(stand_in, tmp_path, **NARROW)
    elif torch.cuda.mem_get_info()[1] < 44 * 2**30:  # too small for the whole reference's gradients
        backbone = save_shape(shape, tmp_path, num_hidden_layers=8)
    else:
        backbone = save_shape(shape, tmp_path)

    def load(dtype):
        gc.collect()  # the one before
        return random_model(backbone, schema_first_from=None, dtype=dtype, std=0.01)

    rng = random.Random(0)
    asked, trained = cold(40, 6, 2)(rng) + cold(2200, 5)(rng), cold(150, 2)(rng)
    model = load(torch.float32).to(device)
    logits, gradient = expected_logits(model, asked), expected_gradients(model, trained)
    del model

    model = load(torch.bfloat16).to(device)
    max_gap, max_gradient_gap = limits_in_bf16(model, asked, logits, trained, gradient)
    model.recompute_activations()
    assert gradient_gap(model.train(), trained, gradient) < max_gradient_gap
    del model

    engine = TreeEngine(load(torch.bfloat16))
    engine.warm_up()
    assert worst_gap(engine, asked, logits) < max_gap
    assert_replays_graphs(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_equals_the_reference_in_fp32(backbone_of, device, family):
    backbone, requests = backbone_of(family), random_requests(1, count=8)
    engine = TreeEngine(random_model(backbone), SMALL)
    engine.warm_up()
    assert worst_gap(engine, requests, expected_logits(random_model(backbone).to(device), requests)) < 1e-5
    assert_replays_graphs(engine)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_flex_attention_equals_the_reference_in_gradients(backbone_of, device, family):
    model, requests = random_model(backbone_of(family)).to(device), random_requests(0)
    expected = expected_gradients(model, requests)
    found = gradients(model, model(render(model.renderer, requests)))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("layout", ["apart", "joint"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_equals_the_reference_in_answers_and_gradients(backbone_of, device, kind, layout):
    served = random_encoder(backbone_of(kind), layout)
    engine = get_family(served.spec).engine(served, SMALL)
    engine.warm_up()
    model, requests = random_encoder(backbone_of(kind), layout).to(device), random_requests(1, count=8)
    assert worst_gap(engine, requests, expected_logits(model, requests)) < 1e-4
    assert_replays_graphs(engine)
    requests = random_requests(0)
    expected = expected_gradients(model, requests)
    found = gradients(model, model(render(model.renderer, requests)))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("kind", "layout"), [("bert", "joint"), ("mpnet", "apart"), ("modernbert", "apart")])
def test_an_encoder_in_bf16_serves_and_learns_on_varied_lengths(tmp_path, device, kind, layout):
    # Heads of 64, which every backend of attention takes.
    backbone = save_encoder(tmp_path, kind, hidden_size=128, num_attention_heads=2, initializer_range=0.05)
    rng = random.Random(0)
    requests = [{"state": text(rng, longest), "questions": {"menu": MENU}} for longest in range(1, 500, 20)]
    exact = random_encoder(backbone, layout).to(device)
    logits, gradient = expected_logits(exact, requests), expected_gradients(exact, requests)
    model = random_encoder(backbone, layout, torch.bfloat16).to(device)
    max_gap, max_gradient_gap = limits_in_bf16(model, requests, logits, requests, gradient)

    served = random_encoder(backbone, layout, torch.bfloat16)
    engine = get_family(served.spec).engine(served, EngineSettings())
    engine.warm_up()
    assert worst_gap(engine, requests, logits) < max_gap
    assert_replays_graphs(engine)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiled:
        assert gradient_gap(model, requests, gradient) < max_gradient_gap
    # cuDNN builds a plan for each new shape, which takes far longer than a pass.
    backends = {event.name for event in profiled.events() if "aten::_scaled_dot_product" in event.name}
    assert backends
    assert not any("cudnn" in name for name in backends)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", WIDE_HEADS)
def test_wide_heads_serve_and_learn_in_both_precisions(tmp_path, device, family, precision):
    backbone, (dtype, most) = save_backbone(tmp_path, family, **WIDE_HEADS[family]), PRECISIONS[precision]
    exact, requests = random_model(backbone).to(device), random_requests(1)
    engine = TreeEngine(random_model(backbone, dtype=dtype), SMALL)
    engine.warm_up()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert worst_gap(engine, requests, expected_logits(exact, requests)) < most
    assert_replays_graphs(engine)

    model, requests = random_model(backbone, dtype=dtype).to(device), random_requests(0)
    assert gradient_gap(model, requests, expected_gradients(exact, requests)) < 2 * most


@pytest.mark.parametrize("family", WIDE_HEADS)
def test_the_checks_pass_with_wide_heads(tmp_path, family):
    model = random_model(save_backbone(tmp_path, family, **WIDE_HEADS[family]))
    checks = run_checks(engine_for_checks(model, []))
    assert [checks[name]["passed"] for name in ("isolation", "packed", "forgery")] == [True] * 3


@pytest.mark.parametrize("precision", PRECISIONS)
def test_answers_hold_at_every_step_of_a_rollouts_merge(tmp_path, device, precision):
    backbone, (dtype, most) = save_backbone(tmp_path, "qwen3", **WIDE_HEADS["qwen3"]), PRECISIONS[precision]

    def newer(dtype):
        model = random_model(backbone, dtype=dtype)
        for parameter in model.adapter():
            parameter.data = parameter.data.flip(0)
        return model

    requests, gaps = random_requests(1), []
    expected = expected_logits(newer(torch.float32).to(device), requests)
    settings = EngineSettings(cache_mb=0, pack_tokens=384)
    old = TreeEngine(random_model(backbone, dtype=dtype), settings)
    new = TreeEngine(newer(dtype), settings, old.shared)
    rendered = render(new.renderer, requests)
    with ThreadPoolExecutor(1) as model_thread:

        def answer():
            gaps.append(largest_gap([row for each in rendered for row in new.logits([each])[0]], expected))

        def between_passes(work, *arguments):
            result = model_thread.submit(work, *arguments).result()
            model_thread.submit(answer).result()
            return result

        old.warm_up()
        if new.shared.merges:
            new.shared.merge(new.adapter, merged_backbone(newer(dtype)), between_passes)
        new.warm_up(between_passes)
    assert torch.tensor(gaps).max() < most
    assert_replays_graphs(new)


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_zero_3_validates_and_exports(tmp_path, device, tune):
    for needed in ("deepspeed", "ray"):
        pytest.importorskip(needed)
    workers = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    assert export_gap(tmp_path, tune, "bf16", workers, **WIDE_HEADS["qwen3"]) < 0.05
