"""What a converter makes of a foreign model, and writing that as a checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from branchwise.artifacts.backbones import text_config
from branchwise.artifacts.checkpoint import ADAPTER, BACKBONE, Checkpoint
from branchwise.contract.requests import TYPES
from branchwise.contract.trained import TrainedQuestion
from branchwise.formats.manifest import Calibration, Manifest
from branchwise.model.spec import Limits, ModelSpec
from branchwise.model.tokenizer import SafeTokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from branchwise.artifacts.published.lora import Lora


def cap_limits(*contexts: int) -> Limits:
    return Limits(path_tokens=min(Limits().path_tokens, *contexts))


def with_fixed_date(template: Any) -> Any:
    """Some Jinja templates write today's date, which must not change a model's answers."""
    if isinstance(template, str) and "strftime_now" in template:
        return "{% macro strftime_now(format) %}01 Jan 2026{% endmacro %}" + template
    return template


def control_tokens(pretrained: Any, template: str = "") -> list[int]:
    """Returns the special tokens, and any other added one that the template writes, such as `<think>`."""
    return sorted(
        number
        for number, token in pretrained.added_tokens_decoder.items()
        if number != pretrained.unk_token_id
        if token.special or (token.content.strip() and token.content in template)
    )


@dataclass(frozen=True)
class Converted:
    """A foreign model in our terms."""

    spec: ModelSpec
    pretrained: Any
    """transformers' tokenizer."""
    head: Mapping[str, "Tensor"]
    calibration: Calibration | None = None
    """Its publisher's temperatures. They count no questions, so the gate asks for a calibration here."""
    lora: "Lora | None" = None
    whole_backbone: tuple[Any, Iterable[tuple[str, "Tensor"]]] | None = None
    """A config and weights, where the backbone is the model's own."""

    def write(self, name: str, folder: Path) -> None:
        from branchwise.artifacts import weights

        if self.lora:
            whole = self.whole_backbone
            self.lora.require_whole(whole[0] if whole else text_config(self.spec.backbone))
        if self.whole_backbone:
            config, tensors = self.whole_backbone
            weights.write_shards(tensors, folder / BACKBONE)
            config.save_pretrained(folder / BACKBONE)
        if self.lora:
            self.lora.write(folder / ADAPTER)
        # It is meant for any question, so none gets a warning.
        questions = list(map(TrainedQuestion.make_wildcard, TYPES))
        spec = self.spec.model_copy(update={"questions": questions, "key_order": []})
        manifest = Manifest(name=name, spec=spec, weights="none", calibration=self.calibration)
        manifest = manifest.with_weights(bool(self.whole_backbone), bool(self.lora))
        head = {key: tensor.float().contiguous() for key, tensor in self.head.items()}
        tokenizer = SafeTokenizer(self.pretrained.backend_tokenizer)
        weights.save_head(head, tokenizer, manifest, [], folder)
        Checkpoint(folder).check_files()
