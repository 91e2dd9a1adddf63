"""int8 stays near fp32, and gives one answer in any pack, on any lane and on every instruction set."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from answers import save_checkpoint, save_encoder_checkpoint
from branchwise import Decider
from branchwise.errors import InputError
from branchwise.model import compute
from branchwise.model.compute import Compute, has_int8
from branchwise.model.family import get_family
from branchwise.model.int8 import products, rows
from branchwise.model.int8.instructions import AMX, AVX2, VNNI, best_instructions
from branchwise.model.int8.kernels import Int8Kernels, Int8Projection
from branchwise.model.lanes import choose_lanes
from branchwise.model.spec import EngineSettings
from tiny import (
    ENCODERS,
    FAMILIES,
    HYBRIDS,
    largest_gap,
    numbers,
    random_encoder,
    random_model,
    random_requests,
    render,
)

pytestmark = pytest.mark.skipif(not has_int8(), reason="int8 needs AVX2")

# The head is in fp32, and rounds by its batch.
SAME = 1e-5
# Random weights in 48 dimensions magnify rounding several times as much as a trained model's do.
NEAR_ON_AVERAGE = 0.03
MODELS = [*((family, None) for family in FAMILIES), *((kind, "apart") for kind in ENCODERS)]
MODELS += [("bert", "joint"), ("modernbert", "joint")]


def build_engine(backbone, layout=None, precision="int8", sibling=None, **settings):
    model = random_encoder(backbone, layout) if layout else random_model(backbone)
    model.compute = Compute.for_inference(precision)
    return get_family(model.spec).engine(model, EngineSettings(**settings), sibling)


def make_rows(engine, requests):
    return [row for rows in engine.logits(render(engine.renderer, requests)) for row in rows]


def short_enough(seed, layout):
    requests = random_requests(seed, count=6)
    return [each | {"state": str(each["state"])[:60]} for each in requests] if layout == "joint" else requests


def mean_gap(logits, expected):
    return np.mean([largest_gap([row], [other]) for row, other in zip(logits, expected, strict=True)])


@pytest.mark.parametrize(("family", "layout"), MODELS)
def test_an_answer_is_near_fp32s_and_the_same_alone_in_a_pack_and_from_the_cache(backbone_of, family, layout):
    backbone, requests = backbone_of(family), short_enough(3, layout)
    engine = build_engine(backbone, layout, pack_tokens=700)
    packed = make_rows(engine, requests)
    assert 0 < mean_gap(packed, make_rows(build_engine(backbone, layout, "fp32"), requests)) < NEAR_ON_AVERAGE

    cached = make_rows(engine, requests)
    uncached = build_engine(backbone, layout, cache_mb=0)
    alone = [row for request in requests for row in make_rows(uncached, [request])]
    for other in (cached, alone):
        if family in HYBRIDS:  # its recurrence rounds by the pack, which tips some integers
            assert mean_gap(packed, other) < NEAR_ON_AVERAGE / 3
        else:
            assert largest_gap(packed, other) < SAME


@pytest.mark.parametrize(("family", "layout"), [("llama", None), ("bert", "apart")])
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_lanes_change_no_answer(backbone_of, family, layout, precision):
    engine = build_engine(backbone_of(family), layout, precision, cache_mb=0)
    threads = torch.get_num_threads()
    answers = []
    try:
        for count in (1, 2, 6):
            torch.set_num_threads(count)
            answers.append(make_rows(engine, random_requests(5)))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert max(largest_gap(answers[0], other) for other in answers[1:]) < SAME


@pytest.mark.parametrize(
    ("cores", "lengths"), [(1, [256] * 3), (2, [90, 100]), (7, [256] * 7), (7, [200] * 3), (64, [256] * 64)]
)
def test_long_texts_of_one_pass_are_computed_apart(backbone_of, cores, lengths, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    engine = build_engine(backbone_of("bert"), "apart")
    assert list(engine._split_passes(lengths, None)) == [(0, len(lengths))]
    runs = engine._in_lanes(lambda run: torch.tensor([run]), range(len(lengths)), lengths)
    assert runs.tolist() == [[number] for number in range(len(lengths))]


def test_torchs_own_threads_leave_the_cores_to_an_encoders_lanes(backbone_of, monkeypatch):
    engine = build_engine(backbone_of("bert"), "apart")
    seen = set()

    def watch(compute, _):
        lanes = choose_lanes(compute, 2048)
        seen.add((torch.get_num_threads(), lanes.count))
        return lanes

    monkeypatch.setattr("branchwise.model.encoder.engine.choose_lanes", watch)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        make_rows(engine, random_requests(5))
        assert (seen, torch.get_num_threads()) == ({(1, 3)}, 3)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("other_precision", ["int8", "fp32"])
def test_another_version_on_the_same_backbone_changes_no_answer(backbone, other_precision):
    requests = random_requests(4)
    expected = make_rows(build_engine(backbone), requests)
    model = random_model(backbone)
    model.compute = Compute.for_inference(other_precision)
    for parameter in model.adapter():
        parameter.data *= -2
    other = get_family(model.spec).engine(model, EngineSettings())
    others_before = make_rows(other, requests)
    assert largest_gap(others_before, expected) > 0.05

    assert largest_gap(make_rows(build_engine(backbone, sibling=other), requests), expected) < SAME
    assert largest_gap(make_rows(other, requests), others_before) < SAME


@pytest.mark.parametrize("instructions", [AVX2, VNNI, AMX])
@pytest.mark.parametrize(
    ("count", "inputs", "outputs"), [(1, 64, 3), (17, 100, 70), (33, 576, 192), (64, 8, 33)]
)
def test_every_product_gives_the_exact_sums_of_the_most_extreme_inputs(instructions, count, inputs, outputs):
    if instructions > best_instructions():
        pytest.skip("this processor lacks them")
    rng = np.random.default_rng(0)
    weight, scales = rows.quantise_weights(rng.standard_normal((outputs, inputs), np.float32))
    weights = products.pack_weights(weight, scales, scales)._replace(instructions=instructions)
    signed = rng.choice([-127, 127], (products.STRIP, weight.shape[1]))
    sums = products.blank_sums(weights)
    products.multiply((signed + products.ZERO_POINT).astype(np.uint8), count, weights, sums)
    assert (sums[:count, :outputs] == signed[:count] @ weight.T.astype(np.int64)).all()


def test_a_component_that_dwarfs_the_rest_leaves_them_their_precision():
    torch.manual_seed(0)
    weight, inputs = torch.randn(32, 256), torch.randn(16, 256)
    inputs[:, 7], weight[:, 7] = 300, 0
    exact = inputs @ weight.T
    step = inputs.abs().amax(1, keepdim=True) / 127
    plain_error = ((inputs / step).round() * step @ weight.T - exact).std()
    assert (Int8Projection(weight, None)(inputs) - exact).std() < plain_error / 2


def test_a_row_of_zeros_gives_the_bias_and_a_nan_reaches_only_its_own_row():
    projection = Int8Projection(torch.randn(5, 10), torch.arange(5.0))
    inputs = torch.zeros(3, 10)
    inputs[1, 4] = torch.nan
    outputs = projection(inputs)
    assert outputs[1].isnan().all()
    assert outputs[[0, 2]].tolist() == [[0, 1, 2, 3, 4]] * 2


def test_an_activation_that_no_kernel_has_is_computed_as_it_is():
    up, inputs = Int8Projection(torch.randn(8, 10), None), torch.randn(3, 10)
    assert Int8Kernels().activation(torch.relu, False)(up, inputs).equal(up(inputs).relu())


ANSWER = """
import json, sys
from branchwise import Decider
from branchwise.model.int8.instructions import best_instructions
requests = json.load(sys.stdin)
answers = [Decider.load(model, precision="int8").decide_many(requests) for model in sys.argv[1:]]
print(json.dumps([best_instructions(), answers]))
"""


def all_numbers(responses):
    return [number for each in responses for answer in each["answers"].values() for number in numbers(answer)]


@pytest.mark.parametrize(("cap", "instructions"), [("AVX2", AVX2), ("AVX512_CORE_VNNI", VNNI)])
def test_a_cap_on_the_instruction_set_changes_no_answer(backbone_of, tmp_path, cap, instructions):
    if instructions >= best_instructions():
        pytest.skip("this processor has nothing better")
    check_same_answers(backbone_of, tmp_path, instructions, ONEDNN_MAX_CPU_ISA=cap)


@pytest.mark.slow
@pytest.mark.parametrize(("features", "instructions"), [("", AVX2), (",+avxvnni", VNNI)])
def test_kernels_built_without_avx_512_change_no_answer(backbone_of, tmp_path, features, instructions):
    if features and not torch.cpu.get_capabilities().get("avx_vnni"):
        pytest.skip("this processor has no AVX-VNNI")
    built_for = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": f"+avx,+avx2,+fma{features}"}
    check_same_answers(backbone_of, tmp_path, instructions, NUMBA_CACHE_DIR=str(tmp_path), **built_for)


def check_same_answers(backbone_of, tmp_path, instructions, **variables):
    models = [
        save_checkpoint(tmp_path / "causal", backbone_of("llama")),
        save_encoder_checkpoint(tmp_path / "encoder", backbone_of("bert"), "apart"),
    ]
    requests = random_requests(6, count=2)
    printed = subprocess.run(
        [sys.executable, "-c", ANSWER, *models],
        input=json.dumps(requests).encode(),
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        check=True,
    )
    used, answers = json.loads(printed.stdout)
    assert used == instructions
    for model, capped in zip(models, answers, strict=True):
        here = Decider.load(model, precision="int8").decide_many(requests)
        assert all_numbers(capped) == pytest.approx(all_numbers(here), abs=SAME)


def test_a_processor_without_the_instructions_says_so(monkeypatch):
    monkeypatch.setattr(compute, "has_int8", lambda: False)
    with pytest.raises(InputError, match="needs an x86 processor with AVX2"):
        Compute.for_inference("int8")


@pytest.mark.parametrize("threads", [2, 4])
def test_a_long_state_may_have_fewer_reads_than_there_are_lanes(backbone, threads):
    request = {"state": "the box " * 250, "questions": {"q": {"type": "noul", "instructions": "is it red"}}}
    decider = Decider.load(f"base:{backbone}", cache_mb=0)
    before = torch.get_num_threads()
    answers = []
    try:
        for count in (1, threads):
            torch.set_num_threads(count)
            answers.append(decider.decide(request)["answers"]["q"]["noul"])
    finally:
        torch.set_num_threads(before)
    assert answers[0] == pytest.approx(answers[1], abs=1e-5)
