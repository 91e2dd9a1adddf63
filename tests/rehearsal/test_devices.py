"""Passes with the weights on the meta device, which has no numbers. A tensor left on the CPU fails them."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from branchwise.model.compute import Compute
from branchwise.model.encoder import attention
from branchwise.model.family import family_of
from branchwise.model.spec import EngineSettings
from branchwise.model.tree import network
from branchwise.model.tree.attention import flex
from branchwise.model.tree.engine import shared
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.worker import zero
from tiny import ENCODERS, FAMILIES, random_encoder, random_model, random_requests, render

META, aten = torch.device("meta"), torch.ops.aten


class CudasRules(TorchDispatchMode):
    """Meta tensors mix with others more freely than CUDA's do."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.overloadpacket in (aten.to, aten._to_copy):
            try:
                return operator(*arguments, **options)
            except NotImplementedError:  # to the CPU, with no numbers to copy
                return torch.zeros(arguments[0].shape, dtype=arguments[0].dtype)
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf) and leaf.dim()]
        # CUDA also takes CPU indices into a tensor of its own.
        may_mix = operator is aten.copy_.default or (operator is aten.index.Tensor and arguments[0].is_meta)
        assert may_mix or len({tensor.device for tensor in tensors}) < 2, f"{operator} mixes devices"
        return operator(*arguments, **options)


def dense_attention(query, key, value, block_mask, scale, **unused):
    """Triton has no kernels for this device."""
    assert block_mask.kv_indices.device == query.device
    mask = block_mask.mask_mod(
        0, 0, torch.arange(query.shape[2], device=META)[:, None], torch.arange(key.shape[2], device=META)
    )
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    for by_device in (network.ATTENTION, shared.RUNNERS):
        monkeypatch.setitem(by_device, "meta", by_device["cuda"])
    monkeypatch.setattr(Compute, "for_inference", lambda: Compute(META, torch.float32))
    monkeypatch.setattr(flex, "_compiled_attention", lambda: dense_attention)
    monkeypatch.setattr(attention, "pads_attention", lambda device: True)
    # So that `.to` keeps a parameter's identity, as it does between the CPU and CUDA.
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


def initialize_zero_3(model, **unused):
    """Where DeepSpeed leaves a model that was loaded in partitions: its buffers are not moved."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(parameter.to(META), parameter.requires_grad))
    return (SimpleNamespace(device=META),)


def leaf_model(backbone, dtype):
    model = random_model(backbone, dtype=dtype, choice="leaf")
    model.head.add_set_attention()
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_training_leaves_no_tensor_behind(backbone_of, monkeypatch, family, dtype):
    model = leaf_model(backbone_of(family), dtype)
    model.recompute_activations()
    monkeypatch.setattr(zero.deepspeed, "initialize", initialize_zero_3)
    zero.start_engine(model.train(), Train(zero=3))
    batch = render(model.renderer, random_requests(0))
    with CudasRules():
        model(batch).logsumexp(-1).sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.adapter())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_serving_and_a_rollout_leave_no_tensor_behind(backbone_of, family, dtype):
    models = [leaf_model(backbone_of(family), dtype) for _ in range(3)]
    settings, requests = EngineSettings(cache_mb=1, pack_tokens=256), random_requests(0)
    first = TreeEngine(models[0], settings)
    second, merged = TreeEngine(models[1], settings, first.shared), shared.merged_backbone(models[2])
    with CudasRules():
        first.warm_up()
        for _ in ("before the merge", "after it"):
            for engine in (first, second):
                assert len(engine.logits(render(engine.renderer, requests))) == len(requests)
            if first.shared.merges:
                first.shared.merge(second.adapter, merged)
    assert first.cache.pool.is_meta
    assert first.tokens_reused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["apart", "joint"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_leaves_no_tensor_behind(backbone_of, monkeypatch, kind, layout, dtype):
    model = random_encoder(backbone_of(kind), layout, dtype)
    model.recompute_activations()
    monkeypatch.setattr(zero.deepspeed, "initialize", initialize_zero_3)
    zero.start_engine(model.train(), Train(zero=3))
    batch = render(model.renderer, random_requests(0))
    with CudasRules():
        model(batch).logsumexp(-1).sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.adapter())

    served = random_encoder(backbone_of(kind), layout, dtype)
    engine = family_of(served.spec).engine(served, EngineSettings(pack_tokens=256))
    with CudasRules():
        engine.warm_up()
        for _ in ("cold", "cached"):
            assert all(row.is_cpu for rows in engine.logits(batch) for row in rows)
    assert engine.tokens_reused
