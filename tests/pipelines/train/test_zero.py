"""A stage's weights: as they are loaded, and exported under ZeRO-3 with a GPU's settings."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

from answers import save_checkpoint
from branchwise.artifacts.backbones import describe_backbone, pin
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.worker import weights, zero
from tiny import WORDS, render, save_backbone
from zero_3 import export_gap

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("tune", "precision", "most"),
    [
        ("full", "fp32", 1e-5),
        pytest.param("lora", "bf16", 0.03, marks=slow),
        pytest.param("full", "bf16", 0.03, marks=slow),
    ],
)
def test_with_prefetch_the_weights_just_validated_are_exported(tmp_path, tune, precision, most):
    assert export_gap(tmp_path, tune, precision, workers=2) < most


@pytest.mark.parametrize(
    ("tune", "scale", "is_kept"), [("full", 0, False), ("full", 0.5, True), ("lora", 0, True)]
)
def test_a_blank_delimiter_gets_an_embedding_only_where_it_would_be_tuned(
    tmp_path, monkeypatch, tune, scale, is_kept
):
    spec, tokenizer = describe_backbone(str(save_backbone(tmp_path)))
    stored, delimiter = load_file(tmp_path / "model.safetensors"), spec.template.delimiter_token
    before = stored["model.embed_tokens.weight"]
    before[delimiter] *= scale
    save_file({name: value.clone() for name, value in stored.items()}, tmp_path / "model.safetensors")
    spec.backbone = pin(str(tmp_path))
    monkeypatch.setattr(zero, "partitioned_loading", nullcontext)  # which needs a process group

    model = weights.load(None, spec, tokenizer, Recipe(name="a", sources=[{"files": "a.jsonl"}]), tune)
    after = model.backbone.get_input_embeddings().weight.detach()
    assert (after != before).any(1).nonzero().flatten().tolist() == ([] if is_kept else [delimiter])
    if not is_kept:
        torch.testing.assert_close(after[delimiter].norm(), before.norm(dim=1).median())


def test_a_first_stage_after_start_from_renders_as_the_new_model_will(backbone, tmp_path, monkeypatch):
    parent, (spec, tokenizer) = save_checkpoint(tmp_path, backbone), describe_backbone(str(backbone))
    spec.canonical_order = False
    monkeypatch.setattr(zero, "partitioned_loading", nullcontext)
    model = weights.load(
        Checkpoint(parent), spec, tokenizer, Recipe(name="a", sources=[{"files": "a.jsonl"}]), "head"
    )
    asked = {"state": "a", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(WORDS)}}}
    assert list(render(model.renderer, [asked])[0].questions[0].order) == list(range(len(WORDS)))
