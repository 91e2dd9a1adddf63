"""Tiny random backbones, and seeded random requests for them."""

import json
import random
import shutil
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from branchwise.artifacts.backbones import describe_backbone, load_network
from branchwise.contract.requests import Request
from branchwise.model.compute import Compute
from branchwise.model.spec import Readouts

WORDS = [
    *("red", "green", "blue", "small", "medium", "large", "round", "square", "box", "the"),
    *("a", "is", "of", "and", "which", "what", "colour", "size", "shape"),
]
SPECIAL = ["<s>", "</s>", "<spare_0>", "<spare_1>"]
WINDOW = 24
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 4096,
}

FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3_ROPE},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": WINDOW},
    "gemma": {"num_key_value_heads": 1},
    "gemma3_text": {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma3": {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"]},
}


def save_backbone(folder, family="llama", **settings):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    cues = ["Text:", "Question:", "Options:", "Answer:", "Yes if:", "No if:"]
    tokenizer.train_from_iterator([" " + " ".join([*WORDS, "yes", "Yes", "no", "No"]), *cues], trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    shape = {
        "vocab_size": tokenizer.get_vocab_size() + 8,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 32_768,
        "initializer_range": 0.12,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "gemma3_text" if family == "gemma3" else family, **shape | FAMILIES[family] | settings
    )
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = AutoConfig.for_model(family, text_config=config.to_dict(), vision_config=vision)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # norms and biases start as constants, which would hide their being dropped
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def with_config(backbone, folder, **changes):
    """A copy whose config no longer fits its weights, for work that must stop before it loads them."""
    config = shutil.copytree(backbone, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def random_model(backbone, schema_first_from=4, dtype=torch.float32, **readouts):
    """With an adapter and a head that are far from zero, as after training."""
    spec, tokenizer = describe_backbone(str(backbone), Readouts(**readouts), schema_first_from)
    model = load_network(spec, tokenizer, replace(Compute.for_inference(), dtype=dtype))
    torch.manual_seed(1)
    model.add_lora(rank=4, alpha=8)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.08)
    return model.eval()


def text(rng, longest):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, longest)))


def random_question(rng):
    kind, instructions = rng.choice(["choice", "score", "noul"]), text(rng, 8)
    if kind == "choice":
        names = rng.sample(WORDS, rng.randint(1, 7))
        criteria = {name: rng.choice([None, text(rng, 5), {"covers": [text(rng, 2)]}]) for name in names}
    elif kind == "score":
        criteria = [text(rng, 3) for _ in range(rng.randint(1, 5))]
    else:
        criteria = rng.choice([None, {"true": text(rng, 3)}, {"true": text(rng, 3), "false": text(rng, 3)}])
    return {"type": kind, "instructions": instructions, "criteria": criteria}


def random_requests(seed, count=4):
    """Short and long states of every shape, with states, turns and menus that recur between requests."""
    rng = random.Random(seed)
    turns = [text(rng, 60) for _ in range(5)]
    menu = {"type": "choice", "instructions": "which", "criteria": dict.fromkeys(WORDS)}
    requests = []
    for _ in range(count):
        state = rng.choice(
            [text(rng, 20), text(rng, 600), {"a": text(rng, 9)}, turns[: rng.randint(0, 5)], "", turns[0]]
        )
        questions = [rng.choice([random_question(rng)] * 3 + [menu]) for _ in range(rng.randint(1, 5))]
        requests.append(
            {"state": state, "questions": {f"q{i}": question for i, question in enumerate(questions)}}
        )
    return requests


def render(renderer, requests):
    return [renderer.render(Request.model_validate(request)) for request in requests]


def largest_gap(logits, expected):
    """In probabilities. Rows may be padded."""
    gaps = [
        (row.cpu().double().softmax(-1)[: len(other)] - other.cpu().double().softmax(-1)).abs().max()
        for row, other in zip(logits, expected, strict=True)
    ]
    return float(torch.stack(gaps).max().detach())


def numbers(answer):
    return [answer["noul"]] if answer["type"] == "noul" else list(answer["probabilities"].values())


def gradients(model, logits):
    model.zero_grad()
    # A different outcome for each question, so that errors cannot cancel.
    outcomes = [number % int(row.isfinite().sum()) for number, row in enumerate(logits)]
    torch.stack([-row.log_softmax(-1)[k] for row, k in zip(logits, outcomes, strict=True)]).mean().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
