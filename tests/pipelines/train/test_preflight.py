"""What would fail after training fails before it."""

import os

import pytest
import torch

from branchwise import BranchwiseError
from branchwise.artifacts.backbones import describe_backbone, text_config
from branchwise.model.compute import Compute
from branchwise.model.tree.attention import blocked
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe
from branchwise_pipelines.train.preflight import stand_in
from commands import branchwise
from tiny import FAMILIES, save_backbone, with_config
from toy_task import write_toy_recipe


def make_stand_in(backbone):
    spec, tokenizer = describe_backbone(str(backbone))
    return stand_in(text_config(spec.backbone), spec, tokenizer)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_a_stand_in_that_leaves_the_seed_alone(backbone_of, family):
    backbone = backbone_of(family)
    seed = torch.get_rng_state()
    with make_stand_in(backbone) as small:
        small.learn(Compute.for_training("bf16"))
        small.answer()
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_kernel_that_fails_only_in_fp32_at_the_real_width_is_met(tmp_path, monkeypatch):
    attend = blocked.BlockedTreeAttention.__call__

    def too_wide(self, query, *rest):
        if (query.dtype, query.shape[-1]) == (torch.float32, 128):
            raise RuntimeError("No valid triton configs.\nMany more lines")
        return attend(self, query, *rest)

    monkeypatch.setattr(blocked.BlockedTreeAttention, "__call__", too_wide)
    with make_stand_in(save_backbone(tmp_path, "qwen3", head_dim=128)) as small:
        small.learn(Compute.for_training("bf16"))
        with pytest.raises(
            BranchwiseError, match=r"checks would fail here, in fp32 with heads of 128: No.*\.$"
        ):
            small.check()


def test_a_kernel_that_runs_and_gives_no_numbers_is_met(backbone, monkeypatch):
    attend = blocked.BlockedTreeAttention.__call__
    monkeypatch.setattr(blocked.BlockedTreeAttention, "__call__", lambda *given: attend(*given) * torch.nan)
    with make_stand_in(backbone) as small:
        with pytest.raises(BranchwiseError, match=r"Training would fail.*not finite"):
            small.learn(Compute.for_training("fp32"))
        with pytest.raises(BranchwiseError, match=r"checks would fail.*each other's answers"):
            small.check()


def test_a_run_whose_checks_would_not_fit_stops_before_it_loads_any_weights(cluster, backbone, tmp_path):
    vast = with_config(backbone, tmp_path / "vast", intermediate_size=10**10)
    with pytest.raises(BranchwiseError, match=r"train but not finish.*checking in fp32 needs about"):
        run_recipe(load_recipe(write_toy_recipe(tmp_path, vast), ["train.workers=1"]))


@pytest.mark.slow
def test_a_run_whose_checks_would_raise_takes_no_step(cluster, tmp_path):
    short = save_backbone(tmp_path / "short", max_position_embeddings=64)  # the checks' states are longer
    with pytest.raises(BranchwiseError, match="The checks would fail here"):
        run_recipe(load_recipe(write_toy_recipe(tmp_path, short), ["train.workers=1"]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA starts here")
@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "serve", "score"])
def test_a_gpu_that_ray_assigns_and_cuda_cannot_start_is_an_error(backbone, tmp_path, command):
    recipe, model = write_toy_recipe(tmp_path, backbone), f"base:{backbone}"
    arguments = {
        "train": [recipe, "train.workers=1"],
        "serve": [model, "--port", 0],
        "score": [
            model,
            tmp_path / "boxes.csv",
            "--recipe",
            recipe,
            "--out",
            tmp_path / "scores",
            "--actors",
            1,
        ],
    }[command]
    env = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "BRANCHWISE_HOME": str(tmp_path / "home")}
    errors = branchwise(command, *arguments, status=1, env=env, timeout=400).stderr
    assert "Ray assigned a GPU" in errors
    assert "CUDA does not start" in errors
