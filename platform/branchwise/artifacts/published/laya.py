"""laya's checkpoints: a fully tuned encoder in the `joint` layout."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, Field
from transformers.utils import CONFIG_NAME

from branchwise.artifacts import backbones
from branchwise.artifacts.published.converted import Converted, cap_limits
from branchwise.artifacts.published.repository import Repository
from branchwise.contract.requests import MAX_LEVELS, MAX_OPTIONS, TYPES
from branchwise.errors import InputError
from branchwise.formats.manifest import Calibration
from branchwise.model.family import choose_family
from branchwise.model.spec import Backbone, EncoderTemplate

SETTINGS = "rl_agent_config.json"

# laya holds its temperatures to this range when it loads them.
MIN_TEMPERATURE = 0.5
MAX_TEMPERATURE = 5.0
_COUNTS = {"2": range(1, 3), "3-5": range(3, 6), "6-10": range(6, 11), "11+": range(11, MAX_OPTIONS + 1)}
_MAX_OUTCOMES = {"choice": MAX_OPTIONS, "score": MAX_LEVELS, "noul": 2}

_RENAMED = {
    "head.layers.": "layers.",
    "type_emb.": "types.",
    "self_attn.in_proj_": "query_key_value.",
    "self_attn.out_proj": "output",
    "linear1": "up",
    "linear2": "down",
    "norm1": "attention_norm",
    "norm2": "feed_forward_norm",
}
# The last bias is the same for every option, and the other two are no part of an answer.
_UNUSED = ("scorer.3.bias", "act_head.", "temperature")

Finite = Annotated[float, Field(allow_inf_nan=False)]


class LayaSettings(BaseModel):
    """What is read of rl_agent_config.json."""

    encoder: str
    head_layers: int = Field(default=2, ge=0, le=64)
    max_len: int = Field(default=512, gt=2)
    temperature: tuple[Finite, Finite, Finite] = (1.0, 1.0, 1.0)
    temperature_by_options: dict[str, Finite] = {}
    option_layout: str = "sequential"


def convert(repository: Repository) -> Converted:
    settings = repository.settings(SETTINGS, LayaSettings)
    if settings.option_layout != "sequential":
        raise InputError(f"its `option_layout` is {settings.option_layout}, and only sequential is served.")
    backbone = Backbone(name=settings.encoder)
    config_folder = repository.required(f"encoder/{CONFIG_NAME}").parent
    config = backbones.read_text_config(config_folder, repository.source)
    pretrained = repository.tokenizer("tokenizer")
    spec = choose_family(config).new_spec(backbone, pretrained, config, config_folder, "joint")
    assert isinstance(spec.template, EncoderTemplate)
    spec.template.laya_head_layers = settings.head_layers
    spec.canonical_order = False
    spec.limits = cap_limits(spec.limits.path_tokens, settings.max_len)

    renamed = re.compile("|".join(map(re.escape, _RENAMED)))
    encoder: list[tuple[str, Any]] = []
    head = {}
    for name, tensor in repository.weights():
        if name.startswith("encoder."):
            encoder.append((name.removeprefix("encoder."), tensor))
        elif not name.startswith(_UNUSED):
            head[renamed.sub(lambda found: _RENAMED[found[0]], name)] = tensor
    return Converted(spec, pretrained, head, _calibration(settings), whole_backbone=(config, encoder))


def _calibration(settings: LayaSettings) -> Calibration:
    finer: dict[str, float] = dict(zip(TYPES, settings.temperature, strict=True))
    for kind, max_outcomes in _MAX_OUTCOMES.items():
        for size, counts in _COUNTS.items():
            temperature = settings.temperature_by_options.get(f"{kind}:{size}")
            if temperature is not None:
                finer |= {f"{kind}/{count}": temperature for count in counts if count <= max_outcomes}
    held = {key: min(MAX_TEMPERATURE, max(MIN_TEMPERATURE, value)) for key, value in finer.items()}
    return Calibration(temperature=held["choice"], questions=0, finer=held)
