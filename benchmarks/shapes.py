"""Randomly initialised backbones of real shapes, with a tokenizer made on the spot, for offline hosts."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from branchwise.model.compute import Compute
from workloads import VOCABULARY

# Qwen3-0.6B and Qwen3-4B. "tiny" lets a CPU rehearse the GPU scripts.
SHAPES = {
    "tiny": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8},
    "0.6B": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
    },
    "4B": {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    },
}
_TEMPLATE_WORDS = """Text: Question: Options: Answer: the What about yes Yes no No
low medium high billing shipping technical"""


def save_shape(shape: str, folder: Path) -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<end>", "<spare>"], initial_alphabet=alphabet, show_progress=False
    )
    known = [*VOCABULARY, *_TEMPLATE_WORDS.split()]
    tokenizer.train_from_iterator([*known, *(f" {word}" for word in known)], trainer)

    config = Qwen3Config(
        **SHAPES[shape],
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        tie_word_embeddings=True,
    )
    # Tokens that no text produces, since a tokenizer far smaller than its backbone is refused.
    layout = json.loads(tokenizer.to_str())
    unused = range(tokenizer.get_vocab_size(), config.vocab_size)
    layout["model"]["vocab"] |= {f"<{number}>": number for number in unused}
    padded = Tokenizer.from_str(json.dumps(layout))
    PreTrainedTokenizerFast(tokenizer_object=padded, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    with Compute.for_inference().device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
