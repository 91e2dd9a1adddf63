"""The sizing table of docs/cluster.md, computed from the backbones' shapes. It measures nothing."""

import torch
from transformers import Qwen3_5TextConfig

from branchwise.model.compute import Compute
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train import preflight
from branchwise_pipelines.train.memory import GIB, Setting

# Qwen3.5-4B and -9B. The class's defaults give their layers, heads and vocabulary.
SHAPES = [
    Qwen3_5TextConfig(hidden_size=2560, intermediate_size=9216, tie_word_embeddings=True),
    Qwen3_5TextConfig(hidden_size=4096, intermediate_size=12288, tie_word_embeddings=False),
]
PACK = 2048
LONGEST_PATH = 32_768


def training(
    config: Qwen3_5TextConfig, tune: str, workers: int, checkpointing: bool, **settings: object
) -> float:
    setting = Setting(config, Train(**settings), workers, Compute(torch.device("cuda"), torch.bfloat16))
    return setting.need(tune, PACK, checkpointing).total


def serving(config: Qwen3_5TextConfig) -> float:
    return preflight.serving(config, LONGEST_PATH, Compute(torch.device("cuda"), torch.bfloat16)).gpu


def checking(config: Qwen3_5TextConfig) -> float:
    _, checks = preflight.finishing(config, LONGEST_PATH, PACK, Compute(torch.device("cuda"), torch.bfloat16))
    return checks.gpu


ROWS = {
    "LoRA, ZeRO-2, one GPU": lambda config: training(config, "lora", 1, False),
    "The same with gradient checkpointing": lambda config: training(config, "lora", 1, True),
    "Full, ZeRO-3 on 4 GPUs, checkpointing": lambda config: training(config, "full", 4, True, zero=3),
    "The same with `offload: optimizer`": lambda config: training(
        config, "full", 4, True, zero=3, offload="optimizer"
    ),
    "A replica, with its 4 GiB cache and a 32k-token path": serving,
    "The checks in fp32, on records of up to 2,048 tokens": checking,
}

if __name__ == "__main__":
    for name, need in ROWS.items():
        print(f"| {name} | {' | '.join(f'{need(config) / GIB:.0f}' for config in SHAPES)} |")
