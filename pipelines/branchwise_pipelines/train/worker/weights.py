"""Loading the checkpoint that a stage begins with, and exporting the one that it hands on."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.artifacts import weights
from branchwise.artifacts.backbones import load_network
from branchwise.artifacts.checkpoint import BACKBONE, Checkpoint
from branchwise.artifacts.folds import OutOfFold
from branchwise.formats.manifest import Manifest
from branchwise.model.compute import Compute
from branchwise.model.family import get_traits
from branchwise.model.network import Network
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.storage.home import link_tree
from branchwise.storage.location import Location
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.training import Tune
from branchwise_pipelines.train.ranks import is_lead
from branchwise_pipelines.train.worker import onednn, zero

# Of the usual norm. An embedding below it is blank.
BLANK_SHARE = 0.1


def load(
    start: Checkpoint | None, spec: ModelSpec, tokenizer: SafeTokenizer, recipe: Recipe, tune: Tune
) -> Network:
    """Returns the model, with only what the stage tunes unfrozen. So stages may come in any order.

    An adapter that is there already goes on learning in a LoRA stage, and stays as it is in others.
    """
    train = recipe.train
    compute = Compute.for_training(train.precision)
    torch.manual_seed(recipe.seed)
    # A head must be whole to take a checkpoint's weights. Such a model is small, and is split later.
    with nullcontext() if get_traits(spec).has_pretrained_head else zero.partitioned_loading(train):
        model = weights.load(start, compute) if start else load_network(spec, tokenizer, compute)
    # The recipe may order options otherwise, or ask other questions, than the checkpoint did.
    model.use_spec(spec)
    if tune == "lora" and not model.adapter():
        model.add_lora(train.lora_rank, train.lora_alpha)
    model.backbone.requires_grad_(tune == "full")
    for parameter in model.adapter():
        parameter.requires_grad_(tune == "lora")
    if tune == "full" and not get_traits(spec).is_imported:
        _fill_blank_delimiter(model)
    if compute.is_fp32 and not compute.is_gpu:
        onednn.install(model if get_traits(spec).has_deep_head else model.backbone)
    return model


@torch.no_grad()
def _fill_blank_delimiter(model: Network) -> None:
    """Gives the delimiter an embedding of the usual norm, if its own is near zero.

    A token that pretraining never met may have such an embedding, which the first norm magnifies.
    Frozen, that does no harm. Tuned, its gradient is several times all the others, and clipping mutes them.
    """
    embeddings = model.backbone.get_input_embeddings().weight
    delimiter = model.spec.template.delimiter_token
    with zero.gathered([embeddings], to_change=True):
        usual = embeddings.norm(dim=1).median()
        if embeddings[delimiter].norm() < BLANK_SHARE * usual:
            embeddings[delimiter] = usual * F.normalize(embeddings.mean(0), dim=0)


def export(
    model: Network,
    manifest: Manifest,
    hashes: Iterable[int],
    start: Checkpoint | None,
    tune: Tune,
    folder: Location,
    out_of_fold: OutOfFold | None = None,
) -> None:
    """Writes the model as a checkpoint. Every worker must call it, and the first one writes."""
    inherited = start.tuned_backbone() if start else None
    manifest = manifest.with_weights(tune == "full" or bool(inherited), bool(model.adapter()))
    small = [*model.head.learned().values(), *model.adapter()]
    large = _one_by_one(model.full_weights() if tune == "full" else {})
    if not is_lead():
        # Gathering is collective, so the others take part in each one that the lead makes.
        with zero.gathered(small):
            pass
        deque(large, maxlen=0)
        return
    with folder.written() as scratch:
        with zero.gathered(small):
            weights.save(model, manifest, hashes, scratch)
        if out_of_fold:
            out_of_fold.write(scratch)
        if tune == "full":
            weights.write_full_weights(model, large, scratch / BACKBONE)
            Checkpoint(scratch).match_modes()
        elif inherited:
            link_tree(Path(inherited.name), scratch / BACKBONE)


def _one_by_one(parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in parameters.items():
        with zero.gathered([parameter]):
            yield name, parameter
