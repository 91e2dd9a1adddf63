"""The fast path equals the reference: cold, warm, after eviction and in chunks."""

import random
import subprocess
import sys

import pytest
import torch

from branchwise import Decider, InputError, TokenLimitError
from branchwise.model import compute
from branchwise.model.compute import Compute
from branchwise.model.spec import EngineSettings
from branchwise.model.tree.engine import runners
from branchwise.model.tree.engine.engine import TreeEngine
from tiny import (
    FAMILIES,
    HYBRIDS,
    WINDOW,
    WORDS,
    largest_gap,
    random_model,
    random_requests,
    render,
    text,
)

NOUL = {"type": "noul", "instructions": "is the box red"}
MENU = {"type": "choice", "criteria": dict.fromkeys(WORDS)}
TOKEN_BYTES = 2 * 4 * 16 * 4  # layers, key and value heads, head width, fp32


def make_engine(backbone, **settings):
    return TreeEngine(random_model(backbone), EngineSettings(**settings))


def compute_expected(backbone, requests):
    model = random_model(backbone)
    with torch.no_grad():
        return model.reference_logits(render(model.renderer, requests))


def run(engine, requests):
    """The logits, and the tokens computed for them."""
    before = engine.tokens_computed
    logits = [row for rows in engine.logits(render(engine.renderer, requests)) for row in rows]
    return logits, engine.tokens_computed - before


def about(state, *questions):
    return [{"state": state, "questions": {str(i): q for i, q in enumerate(questions or [NOUL])}}]


def words(word, count):
    return " ".join([word] * count)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in HYBRIDS])
def test_cold_warm_evicted_and_chunked_all_equal_the_reference(backbone_of, family):
    backbone = backbone_of(family)
    requests = random_requests(1, count=6) + about(text(random.Random(0), 900), NOUL, MENU)
    expected = compute_expected(backbone, requests)
    assert len(requests[-1]["state"].split()) > 10 * WINDOW

    engine = make_engine(backbone, cache_mb=1.5)
    (cold, cold_tokens), (warm, warm_tokens) = run(engine, requests), run(engine, requests)
    run(engine, about(words("green", 7000)))
    evicted, evicted_tokens = run(engine, requests)
    chunked, chunked_tokens = run(make_engine(backbone, cache_mb=0, pack_tokens=40), requests)

    assert warm_tokens < cold_tokens == evicted_tokens <= chunked_tokens
    for logits in (cold, warm, evicted, chunked):
        assert largest_gap(logits, expected) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_any_history_and_any_budgets_leave_the_answers_alone(backbone_of, seed):
    rng, backbone = random.Random(seed), backbone_of(("llama", "qwen2")[seed % 2])
    requests = random_requests(seed, count=10)
    expected = [compute_expected(backbone, [request]) for request in requests]
    engine = make_engine(
        backbone, cache_mb=rng.choice([0.01, 0.1, 0.3]), pack_tokens=rng.choice([1, 90, 700])
    )
    for _ in range(12):
        picked = rng.choices(range(10), k=rng.randint(1, 5))
        logits, _ = run(engine, [requests[index] for index in picked])
        assert largest_gap(logits, [row for index in picked for row in expected[index]]) < 1e-5
        assert engine.cache.num_bytes <= engine.cache.budget_bytes


def test_a_known_state_menu_or_earlier_turn_costs_nothing(backbone):
    engine, turns = make_engine(backbone), [words("red", 50), words("blue", 60), words("box", 70)]
    question = run(engine, about(words("the", 500)))[1] - 500 - len(["<s>", "Text", ":"])
    assert run(engine, about(words("the", 500)))[1] == question

    run(engine, about(turns[:2]))
    assert run(engine, about(turns))[1] == 1 + 70 + question

    run(engine, about("red", MENU))
    assert run(engine, about("blue box", MENU))[1] == len(["blue", "box", "|", "Answer", ":"])


def test_equal_roots_in_one_pack_are_computed_once_even_with_the_cache_off(backbone):
    engine, state = make_engine(backbone, cache_mb=0), words("the", 500)
    other = NOUL | {"instructions": "is the box blue"}
    assert run(engine, about(state) + about(state, other))[1] == run(engine, about(state, NOUL, other))[1]
    assert engine.cache.num_bytes == 0


def test_the_least_recently_used_goes_first(backbone):
    engine = make_engine(backbone, cache_mb=250 * TOKEN_BYTES / 2**20)

    def is_hit(word):
        return run(engine, about(words(word, 100)))[1] < 100

    order = ["red", "blue", "red", "green", "red", "blue"]
    assert [is_hit(word) for word in order] == [False, False, True, False, True, False]


def test_two_versions_of_one_backbone_share_no_entry(backbone):
    requests = about(words("red", 100))
    run(make_engine(backbone), requests)
    assert Decider.load(f"base:{backbone}")._engine.cache.num_bytes == 0


def test_a_failed_pass_leaves_the_cache_sound(backbone, monkeypatch):
    engine, requests = (
        make_engine(backbone, cache_mb=0.2, pack_tokens=300),
        about(words("red", 900), NOUL, MENU),
    )
    real = runners.Runner.__call__

    def fail_after_writing(self, pack, *others):
        states = real(self, pack, *others)
        if pack.num_past > 500:
            raise MemoryError
        return states

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(runners.Runner, "__call__", fail_after_writing)
        run(engine, requests)
    assert engine.cache.num_bytes <= engine.cache.budget_bytes
    assert largest_gap(run(engine, requests)[0], compute_expected(backbone, requests)) < 1e-5


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_without_onednn_the_plain_kernels_agree(backbone_of, monkeypatch, family):
    """These are the kernels that a GPU runs."""
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    backbone, requests = backbone_of(family), random_requests(2)
    assert largest_gap(run(make_engine(backbone), requests)[0], compute_expected(backbone, requests)) < 1e-5


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_bf16_stays_close_and_reads_out_in_fp32(backbone_of, monkeypatch, family):
    if not compute.has_bf16():
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    backbone, requests = backbone_of(family), random_requests(2)
    logits, _ = run(TreeEngine(random_model(backbone, dtype=torch.bfloat16)), requests)
    assert logits[0].dtype == "float32"
    assert 1e-5 < largest_gap(logits, compute_expected(backbone, requests)) < 0.03


def test_a_cpu_uses_bf16_only_when_asked_and_able(backbone, monkeypatch):
    monkeypatch.setattr(compute, "has_bf16", lambda: True)
    assert [Compute.for_inference(name).dtype for name in ("auto", "bf16")] == [torch.float32, torch.bfloat16]
    monkeypatch.setattr(compute, "has_bf16", lambda: False)
    with pytest.raises(InputError, match="no bf16"):
        Decider.load(f"base:{backbone}", precision="bf16")


def test_the_full_limits_work_and_one_token_more_is_refused(backbone):
    engine = make_engine(backbone)
    spare = 32_768 - render(engine.renderer, about("red"))[0].usage_tokens
    state = " ".join(random.Random(0).choices(WORDS, k=spare + 1))
    assert render(engine.renderer, about(state))[0].usage_tokens == 32_768
    siblings = [{"type": "noul", "instructions": f"{a} {b}"} for a in WORDS for b in WORDS] * 12
    (request,) = about(state, NOUL, *siblings[:4096])
    assert render(engine.renderer, [request])[0].usage_tokens == 65_536

    assert largest_gap(run(engine, [request])[0][:1], compute_expected(backbone, about(state))) < 1e-5
    for longer in (about(state + " red"), about(state, NOUL, *siblings[:4097])):
        with pytest.raises(TokenLimitError):
            render(engine.renderer, longer)


def test_a_23000_token_state_with_1500_questions_fits_in_4_gb(backbone):
    program = f"""
import sys; sys.path[:0] = {sys.path!r}
import re, branchwise
questions = {{str(n): {{"type": "noul", "instructions": f"is {{n}} red"}} for n in range(1500)}}
decider = branchwise.Decider.load("base:{backbone}")
response = decider.decide({{"state": "red box " * 11_500, "questions": questions}})
print(len(response["answers"]), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    answers, peak_kib = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert answers == 1500
    assert peak_kib * 1024 < 4e9
