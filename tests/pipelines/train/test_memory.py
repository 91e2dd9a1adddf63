import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from branchwise.model.compute import Compute
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.memory import GIB, Setting

EIGHT_B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151_936}


def need(tune="full", checkpointing=False, **train):
    config = AutoConfig.for_model("qwen3", num_key_value_heads=8, **EIGHT_B)
    return Setting(config, Train(**train), 8, Compute(torch.device("cuda"), torch.bfloat16)).need(
        tune, 4096, checkpointing
    )


def test_the_weights_are_counted_right():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model("qwen3", num_key_value_heads=8, **EIGHT_B)
        )
    assert need(zero=0).weights == pytest.approx(2 * model.num_parameters(), rel=1e-3)


def test_each_way_to_save_memory_lowers_the_estimate():
    totals = [
        *(need(zero=stage).total for stage in range(4)),
        need(zero=3, checkpointing=True).total,
        *(need(zero=3, checkpointing=True, offload=what).total for what in ("optimizer", "all")),
    ]
    assert totals == sorted(set(totals), reverse=True)
    assert totals[0] > 80 * GIB > totals[3]
