"""Replayed passes give the reference's answers, and one that would not is never used."""

import pytest
import torch

from branchwise.model import graphs
from branchwise.model.encoder.attention import DensePack
from branchwise.model.family import get_family
from branchwise.model.spec import EngineSettings
from branchwise.model.tree import scan
from recording import capture, with_graphs
from tiny import ENCODERS, largest_gap, random_encoder, random_model, random_requests, render

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    with_graphs(monkeypatch, "cpu")


def served(make):
    """Returns a warm engine, and its largest gap from the reference over requests that come one at a time."""
    model, consumed = make(), make()
    engine = get_family(model.spec).engine(consumed, EngineSettings(pack_tokens=256, cache_mb=1))
    engine.warm_up()
    warm = engine.num_graphs
    rendered = render(model.renderer, random_requests(1, count=5))
    with torch.no_grad():
        expected = model.reference_logits(rendered)
    found = [[row for request in rendered for row in engine.logits([request])[0]] for _ in ("cold", "cached")]
    return warm, max(largest_gap(logits, expected) for logits in found)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", *ENCODERS, "joint"])
def test_graphs_from_warm_up_give_the_references_answers(backbone_of, kind, caplog):
    def make():
        if kind in (*ENCODERS, "joint"):
            layout = "joint" if kind == "joint" else "apart"
            return random_encoder(backbone_of("modernbert" if kind == "joint" else kind), layout)
        return random_model(backbone_of(kind))

    num_graphs, gap = served(make)
    assert num_graphs >= 3 and gap < 1e-5
    assert "Warning" not in caplog.text


@pytest.mark.parametrize("fault", ["differ from the plain path", "do not run here"])
def test_a_hybrid_keeps_the_plain_path_if_its_kernels_are_at_fault(backbone_of, monkeypatch, caplog, fault):
    def faulty(by_token, weights, plan, states, tails):
        if "differ" not in fault:
            raise RuntimeError("out of resource: shared memory")
        return torch.ones(len(by_token[0]), states.shape[1], states.shape[3])

    monkeypatch.setattr(scan, "_scan", faulty)
    num_graphs, gap = served(lambda: random_model(backbone_of("qwen3_5_text")))
    assert num_graphs == 0 and gap < 1e-5
    assert caplog.text.count(fault) == 1


def test_a_graph_that_froze_a_value_never_answers(caplog):
    runs = graphs.Graphs(CPU, torch.float32)
    numbers = [1.0, 1.0, 1.0, 1.0, 2.0, 3.0]
    results = [
        runs.run(lambda x: x * x.tolist()[0][0], torch.tensor([[n]]), "a shape", 1).item() for n in numbers
    ]
    assert results == [n * n for n in numbers]
    assert not (runs.is_on or len(runs)) and "differs from the plain pass" in caplog.text


def test_a_capture_that_fails_leaves_the_plain_pass(monkeypatch, caplog):
    def failing(work, inputs):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setitem(graphs.CAPTURERS, "cpu", lambda: failing)
    runs = graphs.Graphs(CPU, torch.float32)
    assert [runs.run(torch.neg, torch.tensor([n]), "a shape", 1).item() for n in (1, 2, 3)] == [-1, -2, -3]
    assert "could not be captured" in caplog.text


def test_the_stand_in_notices_a_wait():
    with pytest.raises(AssertionError, match="waits for the device"):
        capture(lambda x: x * x.item(), torch.ones(1))


def test_an_encoder_keeps_the_plain_path_if_its_captured_one_mixes_texts(backbone_of, monkeypatch, caplog):
    create = DensePack.__init__

    def mixing(self, columns):
        create(self, columns)
        self._together_TT = torch.ones_like(self._together_TT)

    monkeypatch.setattr(DensePack, "__init__", mixing)
    num_graphs, gap = served(lambda: random_encoder(backbone_of("bert"), "apart"))
    assert num_graphs == 0 and gap < 1e-5 and "differs from the plain pass" in caplog.text


def test_one_wrong_row_among_many_is_a_difference():
    expected = torch.ones(128, 8)
    assert graphs.agree(expected * 1.01, expected, torch.bfloat16)
    assert not graphs.agree(expected.index_fill(0, torch.tensor(5), 1.3), expected, torch.bfloat16)


def test_a_request_that_repeats_is_replayed_with_no_further_check():
    runs, calls = graphs.Graphs(CPU, torch.float32), []
    for _ in range(10):
        runs.run(lambda x: calls.append(1) or -x, torch.ones(1, 1), "a shape", 1)
    assert len(calls) == 5
