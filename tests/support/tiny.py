"""Tiny random backbones, and seeded random requests for them."""

import json
import random
import shutil
import string
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from branchwise.artifacts.backbones import describe_backbone, load_network
from branchwise.contract.requests import Request
from branchwise.contract.trained import TrainedQuestion
from branchwise.model.compute import Compute
from branchwise.model.encoder.apart.blend import Blend
from branchwise.model.spec import BlendSpec, Readouts
from branchwise.model.words import NUM_FEATURES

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
_HYBRID = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "num_hidden_layers": 3,
}
HYBRIDS = {
    "qwen3_5_text": _HYBRID | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "qwen3_5": _HYBRID | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]},
}
FAMILIES |= HYBRIDS
_WITH_VISION = {
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    "qwen3_5": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 48},
}
ENCODERS = {
    **{kind: {"intermediate_size": 64} for kind in ("bert", "roberta", "xlm-roberta", "mpnet")},
    "distilbert": {"hidden_dim": 64},
    "modernbert": {
        "intermediate_size": 64,
        "local_attention": WINDOW,
        **dict.fromkeys(("bos_token_id", "cls_token_id"), 0),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
    },
}
MENU = {"type": "choice", "instructions": "which", "criteria": dict.fromkeys(WORDS)}


def save_backbone(folder, family="llama", special=SPECIAL, words=WORDS, **settings):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    cues = ["Text:", "Question:", "Options:", "Answer:", "Yes if:", "No if:"]
    if special != SPECIAL:  # a chat model replies with these
        cues += ["Yes", "No", *(f" {letter}" for letter in string.ascii_uppercase)]
    tokenizer.train_from_iterator([" " + " ".join([*words, "yes", "Yes", "no", "No"]), *cues], trainer)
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
        f"{family}_text" if family in _WITH_VISION else family, **shape | FAMILIES[family] | settings
    )
    if family in _WITH_VISION:
        config = AutoConfig.for_model(
            family, text_config=config.to_dict(), vision_config=_WITH_VISION[family]
        )
    model = (AutoModelForImageTextToText if family == "qwen3_5" else AutoModelForCausalLM).from_config(config)
    with torch.no_grad():  # norms and biases start as constants, which would hide their being dropped
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # as they start, linear layers forget within a token or two
                parameter.copy_(torch.linspace(-6, 0, len(parameter)))
    model.save_pretrained(folder)
    return folder


def save_encoder(folder, kind="bert", sentence_files=None, **settings):
    """RoBERTa's relatives get a vocabulary in which text could spell a special token, as theirs allow."""
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    letters = [*string.ascii_letters, *string.digits, *string.punctuation]
    if kind in ("roberta", "xlm-roberta"):
        pieces = [*special, *(f"▁{word}" for word in dict.fromkeys(WORDS)), "▁", *letters]
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        pieces = dict.fromkeys([*special, *WORDS, *letters, *(f"##{letter}" for letter in letters)])
        tokenizer = Tokenizer(
            models.WordPiece({piece: number for number, piece in enumerate(pieces)}, unk_token="<unk>")
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    names = ("cls_token", "pad_token", "sep_token", "unk_token", "mask_token")
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, **dict(zip(names, special, strict=True))
    ).save_pretrained(folder)
    shape = {
        "vocab_size": len(pieces),
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "pad_token_id": 1,
    }
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **shape | ENCODERS[kind] | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    for name, content in (sentence_files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def save_pair_scorer(folder, kind="bert", labels=("LABEL_0",), **settings):
    """Its tokenizer joins two texts as the architecture's own does."""
    save_encoder(folder, kind, **settings)
    pretrained = PreTrainedTokenizerFast.from_pretrained(folder)
    between = "</s> </s>" if kind in ("roberta", "xlm-roberta", "mpnet") else "</s>"
    second = ":1" if kind == "bert" else ""
    pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", f"<s> $A {between} $B{second} </s>{second}", [("<s>", 0), ("</s>", 2)]
    )
    pretrained.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    inputs = ["input_ids", *(["token_type_ids"] if second else []), "attention_mask"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_input_names": inputs}))
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(folder, id2label=dict(enumerate(labels)))
    model.save_pretrained(folder)
    return folder


def sentence_files(window=64, pooling="mean_tokens", prompts=None, modules=("Transformer", "Pooling")):
    """What sentence-transformers saves beside an encoder."""
    return {
        "modules.json": [{"type": f"sentence_transformers.models.{module}"} for module in modules],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": {"max_seq_length": window},
        "config_sentence_transformers.json": {"prompts": prompts or {}},
    }


def random_encoder(backbone, layout, dtype=torch.float32, questions=None):
    """With an adapter and a head that are far from zero, as after training."""
    spec, tokenizer = describe_backbone(str(backbone), layout=layout)
    spec.questions = [
        TrainedQuestion.build(name, asked) for name, asked in (questions or {"menu": MENU}).items()
    ]
    spec.blend = BlendSpec(layers=[0, 1]) if layout == "apart" else None
    torch.manual_seed(1)
    model = load_network(spec, tokenizer, replace(Compute.for_inference(), dtype=dtype))
    model.add_lora(rank=4, alpha=8)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        if layout == "apart":
            model.head.table.weight[0] = 0
            model.head.blend = random_blend(model)
        elif layout == "joint":
            model.head.scorer[-1].weight *= 10
    return model.eval()


def random_blend(model):
    """Weights for every earlier layer, and for one hash in 64."""
    config, num_rows = model.backbone.config, model.head.table.num_embeddings
    hashes = torch.arange(0, NUM_FEATURES, 64)
    layers = torch.randn(min(2, config.num_hidden_layers) * config.hidden_size, num_rows)
    weights = torch.randn(len(hashes), num_rows).half().float()
    layers[:, 0] = weights[:, 0] = 0
    return Blend(layers, hashes, weights)


def with_config(backbone, folder, **changes):
    """A copy whose config no longer fits its weights, for work that must stop before it loads them."""
    config = shutil.copytree(backbone, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def random_model(backbone, schema_first_from=4, dtype=torch.float32, std=0.08, **readouts):
    """With an adapter and a head that are far from zero, as after training."""
    spec, tokenizer = describe_backbone(str(backbone), Readouts(**readouts), schema_first_from)
    model = load_network(spec, tokenizer, replace(Compute.for_inference(), dtype=dtype))
    torch.manual_seed(1)
    model.add_lora(rank=4, alpha=8)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=std)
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
    requests = []
    for _ in range(count):
        state = rng.choice(
            [text(rng, 20), text(rng, 600), {"a": text(rng, 9)}, turns[: rng.randint(0, 5)], "", turns[0]]
        )
        questions = [rng.choice([random_question(rng)] * 3 + [MENU]) for _ in range(rng.randint(1, 5))]
        requests.append(
            {"state": state, "questions": {f"q{i}": question for i, question in enumerate(questions)}}
        )
    return requests


def render(renderer, requests):
    return [renderer.render(Request.model_validate(request)) for request in requests]


def largest_gap(logits, expected):
    """In probabilities. Rows may be padded."""

    def chances(row):
        return torch.as_tensor(row).cpu().double().softmax(-1)

    gaps = [
        (chances(row)[: len(other)] - chances(other)).abs().max()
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
