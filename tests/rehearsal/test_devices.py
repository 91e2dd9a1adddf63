"""Passes with the weights on the meta device, which has no numbers. A tensor left on the CPU fails them."""

from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from branchwise.model import graphs
from branchwise.model.compute import Compute
from branchwise.model.encoder import attention
from branchwise.model.family import get_family
from branchwise.model.spec import EngineSettings
from branchwise.model.tree import network
from branchwise.model.tree.engine import shared
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.worker import zero
from recording import Recording, with_graphs
from tiny import (
    ENCODERS,
    FAMILIES,
    WORDS,
    random_encoder,
    random_model,
    random_requests,
    render,
    save_backbone,
)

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


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    with_graphs(monkeypatch, "meta")
    monkeypatch.setitem(network.ATTENTION, "meta", network.ATTENTION["cuda"])
    monkeypatch.setattr(Compute, "for_inference", lambda: Compute(META, torch.float32))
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
    monkeypatch.setattr("deepspeed.initialize", initialize_zero_3)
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
        assert first.num_graphs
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
    monkeypatch.setattr("deepspeed.initialize", initialize_zero_3)
    zero.start_engine(model.train(), Train(zero=3))
    batch = render(model.renderer, random_requests(0))
    with CudasRules():
        model(batch).logsumexp(-1).sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.adapter())

    served = random_encoder(backbone_of(kind), layout, dtype)
    engine = get_family(served.spec).engine(served, EngineSettings(pack_tokens=256))
    with CudasRules():
        engine.warm_up()
        assert engine.num_graphs
        for _ in ("cold", "cached"):
            assert engine.logits(batch).logits.dtype == "float32"
    assert engine.tokens_reused


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3_5_text", *ENCODERS])
def test_a_captured_pass_depends_on_its_shape_and_on_no_value(backbone_of, monkeypatch, kind):
    """It cannot read one from the device, which has none. Nor may the host's plan leave a trace in it."""
    outlines = defaultdict(set)
    passes = Counter()

    def run(self, work, inputs, shape, num_rows, plain=None):
        work(inputs.to(META))
        with Recording() as recording:
            outputs = work(inputs.to(META))
        outlines[shape].add(tuple(recording.outline()))
        passes[shape] += 1
        return outputs[:num_rows]

    monkeypatch.setattr(graphs.Graphs, "run", run)
    backbone = backbone_of(kind)
    model = random_encoder(backbone, "apart") if kind in ENCODERS else random_model(backbone)
    engine = get_family(model.spec).engine(model, EngineSettings(cache_mb=1, pack_tokens=128))
    with CudasRules():
        for request in render(engine.renderer, random_requests(3, count=4)):
            engine.logits([request])
    assert max(passes.values()) > 1
    assert [len(each) for each in outlines.values()] == [1] * len(outlines)


@pytest.mark.kernels
def test_qwen_3_5s_layers_take_few_launches_outside_a_graph(tmp_path):
    """Narrow, in bf16 with an adapter. Steps that a card compiles count by their parts."""
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * 8
    backbone = save_backbone(tmp_path, "qwen3_5_text", num_hidden_layers=32, layer_types=kinds)
    engine = TreeEngine(
        random_model(backbone, schema_first_from=None, dtype=torch.bfloat16), EngineSettings(cache_mb=64)
    )
    with CudasRules():
        engine.warm_up()
    menu = {"type": "choice", "criteria": dict.fromkeys(["red", "green", "blue", "small"])}
    for tokens, count, most in ((40, 6, 100), (2200, 5, 2000)):
        questions = {str(n): menu | {"instructions": WORDS[n]} for n in range(count)}
        rendered = render(engine.renderer, [{"state": " ".join(["red"] * tokens), "questions": questions}])
        before = engine.tokens_computed
        with Recording() as recording:
            engine.logits(rendered)
        computed, launches = engine.tokens_computed - before, recording.count_launches(META)
        print(f"\n{count} questions on {tokens:,} tokens, {computed:,} in all: {launches:,} launches")
        assert tokens < computed < tokens + 400 and 0 < launches < most
