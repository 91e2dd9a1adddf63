"""Every fast route through an encoder equals transformers' own pass over each sequence."""

import pytest
import torch
from torch import nn

from branchwise.model.encoder import attention, layers
from branchwise.model.encoder.attention import SequencePack
from branchwise.model.encoder.joint.head import JointHead
from branchwise.model.encoder.joint.render import JointQuestion, JointSequence
from branchwise.model.family import get_family
from branchwise.model.kernels import Kernels
from branchwise.model.spec import EngineSettings
from tiny import (
    ENCODERS,
    gradients,
    largest_gap,
    random_encoder,
    random_requests,
    render,
    save_encoder,
    sentence_files,
)

LAYOUTS = ["apart", "joint"]


def build_engine(model, **settings):
    return get_family(model.spec).engine(model, EngineSettings(**settings))


def flat(logits):
    return [row for rows in logits for row in rows]


@pytest.fixture(params=["exact", "padded"])
def grouping(request, monkeypatch):
    """A CPU attends in groups of one length, and a GPU in padded ones."""
    monkeypatch.setattr(attention, "pads_attention", lambda device: request.param == "padded")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ENCODERS)
def test_training_and_the_engine_equal_the_stock_model(backbone_of, grouping, kind, layout):
    model = random_encoder(backbone_of(kind), layout)
    batch = render(model.renderer, random_requests(len(kind), count=5))
    expected = model.reference_logits(batch)
    assert max(float(row.detach().softmax(-1).std()) for row in expected if len(row) > 1) > 0.01
    logits = model(batch)
    assert largest_gap(logits, expected) < 1e-5
    assert torch.allclose(gradients(model, logits), gradients(model, expected), atol=1e-4)

    engine = build_engine(model, pack_tokens=300)
    for _ in ("cold", "cached"):
        assert largest_gap(flat(engine.logits(batch)), expected) < 1e-5
    assert engine.tokens_reused > 0


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_cls_pooling_finishes_the_last_layer_only_there_and_equals_the_stock_model(tmp_path, grouping, kind):
    model = random_encoder(save_encoder(tmp_path, kind, sentence_files(pooling="cls_token")), "apart")
    batch = render(model.renderer, random_requests(3))
    expected = model.reference_logits(batch)
    assert model.spec.template.pooling == "cls"
    assert largest_gap(flat(build_engine(model).logits(batch)), expected) < 1e-5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_recomputing_activations_changes_no_gradient(backbone_of, layout):
    model = random_encoder(backbone_of("mpnet"), layout).train()
    batch = render(model.renderer, random_requests(1))
    plain = gradients(model, model(batch))
    model.recompute_activations()
    assert torch.allclose(gradients(model, model(batch)), plain, atol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bf16_keeps_the_adapter_and_stays_near(backbone_of, layout):
    model = random_encoder(backbone_of("bert"), layout)
    batch = render(model.renderer, random_requests(2))
    expected = model.reference_logits(batch)
    rounded = build_engine(random_encoder(backbone_of("bert"), layout, torch.bfloat16))
    with model.backbone.disable_adapter():
        effect = largest_gap(model.reference_logits(batch), expected)
    assert 0 < largest_gap(flat(rounded.logits(batch)), expected) < effect / 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_paused_request_survives_others_that_empty_a_small_cache(backbone_of, layout):
    model = random_encoder(backbone_of("bert"), layout)
    batch = render(model.renderer, random_requests(5, count=6))
    expected = model.reference_logits(batch)
    engine = build_engine(model, cache_mb=0.01)
    engine.logits(batch[:2])
    pauses = 0
    for logits in engine.passes(batch, 64):
        if not logits:
            pauses += 1
            engine.logits(render(engine.renderer, random_requests(100 + pauses, count=1)))
    assert pauses > 3 and engine.cache.held_bytes <= 0.01 * 2**20
    assert largest_gap(flat(logits), expected) < 1e-5


def test_the_joint_head_is_two_ordinary_pre_norm_layers():
    torch.manual_seed(0)
    head = JointHead(128, num_layers=2)
    with torch.no_grad():
        for parameter in head.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    states = torch.randn(9, 128)
    expected = states + head.types.weight[2]
    for ours in head.layers:
        theirs = nn.TransformerEncoderLayer(128, 2, 512, 0.0, norm_first=True)
        theirs.self_attn.in_proj_weight = ours.query_key_value.weight
        theirs.self_attn.in_proj_bias = ours.query_key_value.bias
        theirs.self_attn.out_proj = ours.output
        theirs.norm1, theirs.norm2 = ours.attention_norm, ours.feed_forward_norm
        theirs.linear1, theirs.linear2 = ours.up, ours.down
        expected = theirs(expected)
    sequence = JointSequence(b"", (0,) * 9, 2, JointQuestion((), 2, (5, 1)))
    logits = head(states, SequencePack([sequence.tokens], torch.device("cpu")), [sequence])
    assert torch.allclose(logits, head.scorer(expected[[5, 1]])[:, 0], atol=1e-5)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
@torch.no_grad()
def test_the_product_that_a_gpu_fuses_equals_the_adapted_maps(backbone_of, kind):
    layer = random_encoder(backbone_of(kind), "apart").stack()._layers[0]
    for maps in (layer.query_key_value, [layer.up], [layer.down]):
        inputs = torch.randn(5, maps[0].in_features)
        expected = torch.cat([linear(inputs) for linear in maps], -1)
        torch.testing.assert_close(layers._projection(Kernels(), *maps)(inputs), expected)
        assert not torch.allclose(torch.cat([linear.base_layer(inputs) for linear in maps], -1), expected)
