"""Randomly initialised backbones of real shapes, with a tokenizer made on the spot, for offline hosts."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from branchwise.model.compute import Compute
from workloads import VOCABULARY

_QWEN_3 = {
    "model_type": "qwen3",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
_QWEN_3_5 = {"model_type": "qwen3_5_text", "tie_word_embeddings": True}


def _sizes(width: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


# The configs' defaults give the rest. The tiny shapes let a CPU rehearse the GPU scripts.
CAUSAL_SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-4B": _QWEN_3_5 | _sizes(2560, 9216, 32, 16),
    "Qwen3-4B": _QWEN_3 | _sizes(2560, 9728, 36, 32),
    "Qwen3-0.6B": _QWEN_3 | _sizes(1024, 3072, 28, 16),
    "tiny": _QWEN_3 | _sizes(64, 64, 2, 8),
    "tiny-hybrid": _QWEN_3_5
    | _sizes(32, 32, 2, 2)
    | {"vocab_size": 1024, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
    | dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16)
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
}
ENCODER_SHAPES: dict[str, dict[str, Any]] = {
    "MiniLM-L6": {"model_type": "bert"} | _sizes(384, 1536, 6, 12),
    "ModernBERT-base": {"model_type": "modernbert"} | _sizes(768, 1152, 22, 12),
    "tiny-encoder": {"model_type": "bert", "vocab_size": 1024} | _sizes(32, 32, 1, 2),
}
SHAPES = CAUSAL_SHAPES | ENCODER_SHAPES

_TEMPLATE_WORDS = """Text: Question: Options: Answer: the What about yes Yes no No
low medium high billing shipping technical"""
_CAUSAL_TOKENS = {"eos_token": "<end>", "pad_token": "<end>"}
_ENCODER_TOKENS = {f"{name}_token": f"<{name}>" for name in ("pad", "cls", "sep", "mask")}


def _new_tokenizer(vocab_size: int, special: dict[str, str]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        special_tokens=[*dict.fromkeys(special.values()), "<spare>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    known = [*VOCABULARY, *_TEMPLATE_WORDS.split()]
    tokenizer.train_from_iterator([*known, *(f" {word}" for word in known)], trainer)
    # Tokens that no text produces, since a tokenizer far smaller than its backbone is refused.
    layout = json.loads(tokenizer.to_str())
    unused = range(tokenizer.get_vocab_size(), vocab_size)
    layout["model"]["vocab"] |= {f"<{number}>": number for number in unused}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(layout)), **special)


def save_shape(shape: str, folder: Path, **changes: Any) -> str:
    is_encoder = shape in ENCODER_SHAPES
    config = AutoConfig.for_model(**SHAPES[shape] | changes)
    tokenizer = _new_tokenizer(config.vocab_size, _ENCODER_TOKENS if is_encoder else _CAUSAL_TOKENS)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with Compute.for_inference().device, torch.no_grad():
        model = (AutoModel if is_encoder else AutoModelForCausalLM).from_config(config, dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # as they start, linear layers forget within a token or two
                parameter.copy_(torch.linspace(-6, 0, len(parameter)))
    model.save_pretrained(folder)
    return str(folder)
