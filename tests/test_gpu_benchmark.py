"""`make bench-gpu`, on tiny shapes. What it times must be the whole work, on both sides."""

import asyncio
import random
import re

import pytest
import torch

import gpu
from branchwise import Decider, Request
from branchwise.model.compute import Compute
from shapes import save_shape
from stock import PaddedStock, StockTrainer
from workloads import cold, labelled, varied

SHAPES = ["tiny-hybrid", "tiny-encoder"]


@pytest.fixture(scope="module", params=SHAPES)
def shaped(request, tmp_path_factory):
    return save_shape(request.param, tmp_path_factory.mktemp(request.param))


def draw_requests(draw):
    return [Request.model_validate(request) for request in draw(random.Random(0))]


def test_every_row_is_printed_beside_stock(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "UNTIMED_REPEATS", 0)
    assert gpu.main(["--shapes", *SHAPES, "--repeats", "1"]) == 0
    printed = re.findall(r"^  (.*?) +[\d.]+ ms .* stock [\d.]+ ms +[\d.]+x$", capsys.readouterr().out, re.M)
    causal, encoder = ([row.title for row in rows] for rows in (gpu.CAUSAL_ROWS, gpu.ENCODER_ROWS))
    assert printed == [*causal, gpu.TRAINING_TITLE, *encoder, gpu.TRAINING_TITLE]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the whole benchmark")
def test_real_shapes_are_refused_without_a_gpu():
    with pytest.raises(SystemExit, match="CUDA does not start"):
        gpu.main([])


@pytest.mark.parametrize(("short", "long", "is_met"), [(9, 45, True), (9.1, 45, False), (9, 45.1, False)])
def test_either_miss_fails_it(short, long, is_met):
    assert gpu.judge(dict(zip(gpu.CAUSAL_ROWS, [short, long, 500], strict=False))) == is_met


def test_callers_share_passes_and_get_their_own_answers(shaped, monkeypatch):
    decider, requests = Decider.load(f"base:{shaped}", cache_mb=0), draw_requests(cold(40, 3, 8))
    expected = decider.decide_many(requests)
    logits, packs = decider._engine.logits, []
    monkeypatch.setattr(decider._engine, "logits", lambda pack: packs.append(len(pack)) or logits(pack))
    with asyncio.Runner() as loop:
        assert gpu.Callers(decider, loop).decide_many(requests) == expected
    assert packs == [8]


def test_padding_and_batches_change_nothing_that_stock_computes(shaped):
    requests, compute = draw_requests(varied(5, 100, 6)), Compute.for_inference("fp32")
    alone = PaddedStock(shaped, compute, batch_tokens=1)
    expected = torch.cat([alone.vectors([request]) for request in requests])
    found = PaddedStock(shaped, compute, batch_tokens=300).vectors(requests)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("trainer_class", [gpu.Trainer, StockTrainer])
def test_a_training_step_updates_every_adapter(shaped, trainer_class):
    trainer = trainer_class(shaped, Compute.for_training("fp32"))
    backbone = getattr(trainer, "model", trainer).backbone
    # These start at zero. Nothing reads BERT's pooler.
    named = backbone.named_parameters()
    adapters = [weight for name, weight in named if "lora_B" in name and "pooler" not in name]
    trainer.take(labelled(random.Random(0), (10, 100), 1, 6))
    assert len(adapters) >= 4
    assert all(weight.any() for weight in adapters)
