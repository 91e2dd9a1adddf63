"""transformers' decision format: a language model that is read at its labels, or a `jev` model's own head."""

from importlib.util import find_spec
from itertools import accumulate
from string import ascii_uppercase
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from transformers.utils import CONFIG_NAME

from branchwise.artifacts import backbones
from branchwise.artifacts.published import lora
from branchwise.artifacts.published.converted import Converted, cap_limits, control_tokens, with_fixed_date
from branchwise.artifacts.published.lora import Lora
from branchwise.artifacts.published.repository import Repository
from branchwise.contract.requests import TYPES, QuestionType, Request
from branchwise.errors import InputError, first_line
from branchwise.formats.manifest import Calibration
from branchwise.model.family import choose_family, get_family
from branchwise.model.spec import JinjaTemplate, ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.storage.text import open_text

SETTINGS = "decision.json"
TEMPLATE = "decision_template.jinja"

# transformers saves the head's weight under either name.
_HEAD_NAMES = {"weight": "proj.weight", "proj.weight": "proj.weight", "proj.bias": "proj.bias"}
_PROBE = Request.model_validate(
    {"state": "A text.", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
)


class DecisionJson(BaseModel):
    """What is read of decision.json."""

    labels: dict[QuestionType, list[str]] = {}
    temperature: dict[QuestionType, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = {}
    chat_template: str | None = None
    noul_options: tuple[Literal["true"], Literal["false"]] | tuple[Literal["false"], Literal["true"]] = (
        "true",
        "false",
    )
    adapter: str | None = None

    def get_labels(self, kind: QuestionType) -> list[str]:
        return self.labels.get(kind) or (["Yes", "No"] if kind == "noul" else list(ascii_uppercase))


def convert(repository: Repository) -> Converted:
    if not find_spec("transformers.decision"):
        raise InputError("this release of transformers cannot read its format. Upgrade transformers.")
    settings = repository.settings(SETTINGS, DecisionJson)
    if path := repository.file(TEMPLATE):
        with open_text(path) as file:
            settings.chat_template = file.read()
    settings.chat_template = with_fixed_date(settings.chat_template)
    _refuse_joint_questions(settings.chat_template)
    adapter = _adapter(repository, settings)
    config_file = repository.file(CONFIG_NAME)
    whole = backbones.read_config(config_file.parent, repository.source) if config_file else None
    pretrained = repository.tokenizer()
    if whole and whole.model_type == "jev":
        converted = _with_its_own_head(repository, settings, whole, pretrained, adapter)
    else:
        converted = _read_at_labels(repository, settings, bool(whole), pretrained, adapter)
    spec = converted.spec
    get_family(spec).renderer(spec, SafeTokenizer(pretrained.backend_tokenizer)).render(_PROBE)
    return converted


def _refuse_joint_questions(template: str | None) -> None:
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import _get_template_variables

    try:
        variables = _get_template_variables(template)
    except TemplateError as error:
        raise InputError(f"its template is damaged: {first_line(error)}") from None
    if "questions" in variables:
        raise InputError(
            "its template puts all `questions` in one prompt, where they change each other's answers."
        )


def _adapter(repository: Repository, settings: DecisionJson) -> Lora | None:
    if not (settings.adapter or repository.file(lora.CONFIG)):
        return None
    adapter = Lora.read(repository, settings.adapter or "")
    if adapter.trained_rows or adapter.embeddings is not None:
        raise InputError("its adapter holds embeddings, and only a LoRA on the decoder's layers is served.")
    return adapter


def _read_at_labels(
    repository: Repository,
    settings: DecisionJson,
    has_weights: bool,
    pretrained: Any,
    adapter: Lora | None,
) -> Converted:
    import torch
    from transformers.decision import label_token_ids

    base = adapter.settings.base_model_name_or_path if adapter else None
    if adapter and base and not has_weights:
        backbone = repository.base(base, adapter.settings.revision)
    elif repository.subfolder:
        raise InputError("its weights are in a subfolder. Download that, and give the folder.")
    else:
        backbone = repository.source
    config = backbones.text_config(backbone)
    try:
        tokens = {kind: label_token_ids(pretrained, tuple(settings.get_labels(kind))) for kind in TYPES}
    except ValueError as error:
        raise InputError(first_line(error)) from None
    *first_rows, num_rows = accumulate(map(len, tokens.values()), initial=0)
    template = _template(
        settings,
        pretrained,
        label_tokens=tokens,
        first_rows=dict(zip(TYPES, first_rows, strict=True)),
        num_rows=num_rows,
        softcap=getattr(config, "final_logit_softcapping", None),
    )
    limits = cap_limits(config.max_position_embeddings)
    spec = ModelSpec(backbone=backbone, template=template, limits=limits)
    head = {"labels.weight": torch.zeros(num_rows, config.hidden_size + 1)}
    return Converted(spec, pretrained, head, _calibration(settings), adapter)


def _with_its_own_head(
    repository: Repository, settings: DecisionJson, whole: Any, pretrained: Any, adapter: Lora | None
) -> Converted:
    import torch

    choose_family(whole.text_config, repository.name)  # refuses a backbone that no family can run
    config = whole.text_config.get_text_config()
    if not getattr(config, "is_causal", True):
        raise InputError("its attention is bidirectional, so a state would see its questions.")
    config.tie_word_embeddings = True  # it has no LM head, and needs none
    published = {_HEAD_NAMES[name]: tensor for name, tensor in repository.weights() if name in _HEAD_NAMES}
    if published.keys() != {"proj.weight", "proj.bias"}:
        raise InputError("its weights lack the head, `proj`.")
    if published["proj.weight"].shape != (len(published["proj.bias"]), config.hidden_size):
        raise InputError("its head, `proj`, does not fit its backbone or its own bias.")
    if lacking := [kind for kind in TYPES if kind not in whole.offsets]:
        raise InputError(f"its config's `offsets` lack {lacking[0]}.")
    rows = torch.cat([published["proj.weight"], published["proj.bias"][:, None]], 1)
    # A label past the head's last row could not be read.
    settings.labels = {kind: settings.get_labels(kind)[: len(rows) - whole.offsets[kind]] for kind in TYPES}
    template = _template(
        settings,
        pretrained,
        label_tokens=None,
        first_rows=whole.offsets,
        num_rows=len(rows),
        softcap=whole.softcap,
    )
    limits = cap_limits(config.max_position_embeddings)
    spec = ModelSpec(backbone=repository.source, template=template, limits=limits)
    weights = (pair for pair in repository.weights() if pair[0] not in _HEAD_NAMES)
    return Converted(
        spec, pretrained, {"labels.weight": rows}, _calibration(settings), adapter, (config, weights)
    )


def _template(settings: DecisionJson, pretrained: Any, **readout: Any) -> JinjaTemplate:
    reserved = control_tokens(pretrained, settings.chat_template or str(pretrained.chat_template))
    if not reserved:
        raise InputError("its tokenizer has no special token.")
    names = {name: token for name, token in pretrained.special_tokens_map.items() if isinstance(token, str)}
    return JinjaTemplate(
        settings=settings.model_dump(mode="json", include={"labels", "chat_template", "noul_options"}),
        tokenizer_settings=names | {"chat_template": with_fixed_date(pretrained.chat_template)},
        delimiter_token=pretrained.eos_token_id if pretrained.eos_token_id in reserved else reserved[0],
        reserved_tokens=reserved,
        **readout,
    )


def _calibration(settings: DecisionJson) -> Calibration | None:
    finer = {str(kind): temperature for kind, temperature in settings.temperature.items()}
    return Calibration(temperature=1.0, questions=0, finer=finer) if finer else None
