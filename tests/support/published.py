"""Tiny random chat models and published checkpoints, the latter written by their publishers' own code."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from branchwise.artifacts.published.kev import KEV_DELIMITERS
from tiny import SPECIAL, save_backbone, save_encoder

CHAT_TEMPLATE = (
    "<|im_start|>system\nToday is {{ strftime_now('%d %b') }}<|im_end|>\n"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think></think>{% endif %}"
)
UNDATED_TEMPLATE = CHAT_TEMPLATE.replace("{{ strftime_now('%d %b') }}", "a day")
DECISION_TEMPLATE = (
    "<|im_start|>{{ state if state is string else state | tojson }}<|split|> {{ question.instructions }}"
    "{% for option in question.options %} ({{ question.labels[loop.index0] }}) {{ option }} "
    "{{ question.descriptions[loop.index0] }}{% endfor %} is<|mark|> unread<|im_end|>"
)
STRUCTURED = {
    "state": {"box": {"red": True, "sizes": [1, 2.5, None, {"a": "é"}, ["b"]]}, "empty": [], "note": None},
    "questions": {
        "pick": {
            "type": "choice",
            "instructions": {"ask": ["which"]},
            "criteria": {"small_box": "", "red": {"a": False}},
        },
        "size": {"type": "score", "instructions": "size", "criteria": ["small", {"is": "large"}]},
        "is": {"type": "noul", "instructions": "is the box red", "criteria": {"false": ["blue"]}},
    },
}


def save_chat_model(folder, family="llama", template=CHAT_TEMPLATE, **settings):
    save_backbone(folder, family, [*SPECIAL, "<|im_start|>", "<|im_end|>", *KEV_DELIMITERS], **settings)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    # As in Qwen, these are not special, and ordinary text becomes them.
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def shake(model):
    torch.manual_seed(2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def save_any2jev(base, folder, **settings):
    from any2jev import DecisionModel

    model = shake(DecisionModel.from_base(str(base), lora_r=4, head_dim=8, device="cpu", **settings))
    model.temperature = 1.7
    model.save(folder)
    return model


def as_kev(any2jev, folder, **changes):
    """kev's code is in no package, so any2jev's files are laid out as kev has them."""
    settings = json.loads((any2jev / "any2jev.json").read_text())
    shutil.copytree(any2jev / "adapter", folder)
    fields = {
        "base": settings["base"],
        "base_revision": None,
        "temperature": settings["temperature"],
        "lora": 4,
    }
    torch.save(fields | {"head": load_file(any2jev / "head.safetensors")} | changes, folder / "head.pt")
    return folder


def save_laya(folder, width=128, **changes):
    from laya.common import DecisionModel

    base = save_encoder(folder.with_name(f"{folder.name}-base"), "modernbert", hidden_size=width)
    settings = {
        "encoder": "answerdotai/ModernBERT-large",
        "head_layers": 2,
        "max_len": 1024,
        "head_max_len": 400,
        "temperature": [1.3, 0.2, 2.0],
        "temperature_by_options": {"choice:3-5": 0.8, "choice:11+": 9.0},
        "act_costs": {"escalate": 0.1},
    } | changes
    model = shake(DecisionModel(AutoModel.from_pretrained(base), settings["head_layers"]))
    AutoTokenizer.from_pretrained(base).save_pretrained(folder / "tokenizer")
    model.encoder.config.save_pretrained(folder / "encoder")
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "rl_agent_config.json").write_text(json.dumps(settings))
    return folder


def save_decision(folder, family="llama", template=UNDATED_TEMPLATE, **settings):
    from transformers.decision import DecisionConfig

    save_chat_model(folder, family, template)
    DecisionConfig(**settings).save_pretrained(folder)
    if settings.get("adapter"):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=4, lora_alpha=3, use_rslora=True, target_modules=["k_proj", "up_proj"])
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
        shake(adapted).save_pretrained(folder / settings["adapter"])
    return folder


def save_jev(folder):
    from transformers import JevConfig, JevForDecision
    from transformers.decision import DecisionConfig

    base = save_chat_model(folder.with_name(f"{folder.name}-base"), "qwen3_5_text")
    config = JevConfig(
        text_config=AutoConfig.from_pretrained(base), hidden_size=48, num_verbalizers=34, softcap=2.0
    )
    model = JevForDecision(config)
    model.model.load_state_dict(AutoModel.from_pretrained(base).state_dict())
    shake(model.proj)
    model.decision_config = DecisionConfig(chat_template=DECISION_TEMPLATE, temperature={"score": 0.7})
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder
