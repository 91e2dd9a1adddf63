"""The checkpoints of kev, and of any2jev, which has kev's template and head in other files."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field
from transformers.utils import CONFIG_NAME

from branchwise.artifacts import backbones
from branchwise.artifacts.published import lora
from branchwise.artifacts.published.converted import Converted, cap_limits, control_tokens
from branchwise.artifacts.published.lora import Lora
from branchwise.artifacts.published.repository import Repository
from branchwise.errors import InputError
from branchwise.formats.manifest import Calibration
from branchwise.model.spec import Backbone, BracketTemplate, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

KEV = "head.pt"
ANY2JEV = "any2jev.json"

KEV_DELIMITERS = ("<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>")
# As far as its publisher has validated it. The largest is validated past our own limit.
KEV_PATH_TOKENS = 8192
_LARGEST_BASE = re.compile(r"\b27B\b", re.IGNORECASE)
_HEAD_NAMES = {
    "q.weight": "query.weight",
    "q.bias": "query.bias",
    "k.weight": "key.weight",
    "k.bias": "key.bias",
}

Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class KevSettings(BaseModel):
    """What is read of head.pt."""

    base: str
    base_revision: str | None = None
    head: dict[str, Any]
    temperature: Temperature = 1.0
    option_isolation: bool = False


class Any2jevSettings(BaseModel):
    """What is read of any2jev.json."""

    base: str
    revision: str | None = None
    delimiters: tuple[str, str, str, str, str]
    temperature: Temperature = 1.0
    max_state: int = Field(default=1024, gt=0)
    max_branch: int = Field(default=1024, gt=0)
    mode: str = "packed"


def convert_kev(repository: Repository) -> Converted:
    settings = repository.pickled(KEV, KevSettings)
    if settings.option_isolation:
        raise InputError(
            "with `option_isolation` its decision sees options that cannot see each other: no tree."
        )
    adapter = whole_backbone = None
    if repository.file(lora.CONFIG) or repository.file(lora.WEIGHTS):
        backbone = repository.base(settings.base, settings.base_revision)
        config = backbones.text_config(backbone)
        pretrained, _ = backbones.load_tokenizer(backbone)
        adapter = Lora.read(repository)
    else:
        backbone = Backbone(name=settings.base, revision=settings.base_revision)
        config = backbones.read_text_config(repository.required(CONFIG_NAME).parent, repository.source)
        config.tie_word_embeddings = True  # it has no LM head, and needs none
        pretrained = repository.tokenizer()
        whole_backbone = config, (pair for pair in repository.weights() if pair[0] != "lm_head.weight")
    spec, head = _described("kev", backbone, config, pretrained, KEV_DELIMITERS, settings.head, adapter)
    validated = [] if _LARGEST_BASE.search(settings.base) else [KEV_PATH_TOKENS]
    spec.limits = cap_limits(config.max_position_embeddings, *validated)
    calibration = Calibration(temperature=settings.temperature, questions=0)
    return Converted(spec, pretrained, head, calibration, adapter, whole_backbone)


def convert_any2jev(repository: Repository) -> Converted:
    settings = repository.settings(ANY2JEV, Any2jevSettings)
    backbone = repository.base(settings.base, settings.revision)
    config = backbones.text_config(backbone)
    pretrained = repository.tokenizer("tokenizer")
    adapter = Lora.read(repository, "adapter")
    published = dict(repository.tensors("head.safetensors"))
    spec, head = _described("any2jev", backbone, config, pretrained, settings.delimiters, published, adapter)
    spec.limits = cap_limits(config.max_position_embeddings, settings.max_state + settings.max_branch)
    # Packed, any2jev ignores a sliding window, so only within one are its answers the stock model's.
    if settings.mode == "packed" and (window := getattr(config, "sliding_window", None)):
        spec.limits = cap_limits(spec.limits.path_tokens, window)
    calibration = Calibration(temperature=settings.temperature, questions=0)
    return Converted(spec, pretrained, head, calibration, adapter)


def _described(
    dialect: Literal["kev", "any2jev"],
    backbone: Backbone,
    config: Any,
    pretrained: Any,
    spellings: Sequence[str],
    published_head: Mapping[str, Any],
    adapter: Lora | None,
) -> tuple[ModelSpec, dict[str, "Tensor"]]:
    import torch

    vocabulary = pretrained.get_vocab()
    if missing := [spelling for spelling in spellings if spelling not in vocabulary]:
        raise InputError(f"its tokenizer lacks the delimiter {missing[0]}.")
    delimiters: Any = tuple(vocabulary[spelling] for spelling in spellings)
    if published_head.keys() != _HEAD_NAMES.keys() or not all(map(torch.is_tensor, published_head.values())):
        raise InputError(f"its head has {', '.join(published_head)}, and not {', '.join(_HEAD_NAMES)}.")
    head = {_HEAD_NAMES[name]: tensor for name, tensor in published_head.items()}
    if head["query.weight"].shape[1:] != (config.hidden_size,):
        raise InputError(f"its head does not fit its base, which is {config.hidden_size} wide.")

    if adapter and adapter.trained_rows:
        if adapter.trained_rows.keys() != set(delimiters):
            raise InputError("its adapter has embeddings for other tokens than the five delimiters.")
        head["embeddings"] = torch.stack([adapter.trained_rows[token] for token in delimiters])
    elif adapter and adapter.embeddings is not None:
        head["embeddings"] = adapter.embeddings[list(delimiters)]
    elif max(delimiters) >= config.vocab_size:
        raise InputError("it has no embeddings for the delimiters that it adds.")
    template = BracketTemplate(
        dialect=dialect,
        delimiters=delimiters,
        reserved_tokens=sorted({*control_tokens(pretrained), *delimiters}),
        pointer_width=len(head["query.weight"]),
        has_own_embeddings="embeddings" in head,
    )
    return ModelSpec(backbone=backbone, template=template), head
