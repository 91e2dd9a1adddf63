"""A stage begins by loading a checkpoint, and hands on another. So stages may come in any order."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.home import link_tree
from branchwise.model import checkpoint, full_weights
from branchwise.model.files import match_modes
from branchwise.model.manifest import Manifest
from branchwise.model.network import DecisionModel
from branchwise.model.spec import ModelSpec
from branchwise.model.tokens import TextEncoder
from branchwise.storage import Place
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train import onednn, zero
from branchwise_pipelines.train.distributed import is_lead
from branchwise_pipelines.train_settings import Tune

# Of the usual norm. An embedding below it is blank.
BLANK_SHARE = 0.1


def load(
    start: Path | None, spec: ModelSpec, encoder: TextEncoder, recipe: Recipe, tune: Tune
) -> DecisionModel:
    """An adapter that is there already goes on learning in a LoRA stage, and stays as it is in others."""
    train, dtype = recipe.train, zero.training_dtype(recipe.train)
    torch.manual_seed(recipe.seed)
    with zero.partitioned_loading(train):
        model = checkpoint.load(start, dtype) if start else DecisionModel(spec, encoder, dtype)
    # The recipe may order options otherwise than the checkpoint did.
    model.use_spec(spec)
    if spec.set_attention:
        model.head.add_set_attention()
    if tune == "lora" and not model.adapter():
        model.add_lora(train.lora_rank, train.lora_alpha)
    model.backbone.requires_grad_(tune == "full")
    for parameter in model.adapter():
        parameter.requires_grad_(tune == "lora")
    if tune == "full":
        _fill_blank_delimiter(model)
    if dtype == torch.float32 and not torch.cuda.is_available():
        onednn.use_in(model.backbone)
    return model


@torch.no_grad()
def _fill_blank_delimiter(model: DecisionModel) -> None:
    """A token that pretraining never met may have an embedding near zero, which the first norm magnifies.

    Frozen, that does no harm. Tuned, its gradient is several times all the others, and clipping mutes them.
    """
    embeddings, delimiter = model.backbone.get_input_embeddings().weight, model.spec.template.delimiter_token
    with zero.gathered([embeddings], to_change=True):
        usual = embeddings.norm(dim=1).median()
        if embeddings[delimiter].norm() < BLANK_SHARE * usual:
            embeddings[delimiter] = usual * F.normalize(embeddings.mean(0), dim=0)


def export(
    model: DecisionModel,
    manifest: Manifest,
    hashes: Iterable[int],
    start: Path | None,
    tune: Tune,
    folder: Place,
) -> None:
    """Every worker must call it, and the first one writes."""
    inherited = start and checkpoint.tuned_backbone(start)
    held = ["full"] * bool(tune == "full" or inherited) + ["adapter"] * bool(model.adapter())
    manifest = manifest.model_copy(update={"weights": "+".join(held) or "none"})
    small, large = [*model.head.learned().values(), *model.adapter()], _one_by_one(model, tune)
    if not is_lead():
        with zero.gathered(small):
            pass
        deque(large, maxlen=0)
        return
    with folder.written() as scratch:
        with zero.gathered(small):
            checkpoint.save(model, manifest, hashes, scratch)
        if tune == "full":
            full_weights.write(model, large, scratch / checkpoint.BACKBONE)
            match_modes(scratch)
        elif inherited:
            link_tree(Path(inherited.name), scratch / checkpoint.BACKBONE)


def _one_by_one(model: DecisionModel, tune: Tune) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in full_weights.named(model).items() if tune == "full" else ():
        with zero.gathered([parameter]):
            yield name, parameter
