"""Whether a node can do its part of a recipe: the memory of each phase, and a try of each."""

from dataclasses import dataclass

from branchwise.artifacts.backbones import config_of
from branchwise.errors import BranchwiseError
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import Compute
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train import preflight
from branchwise_pipelines.train.memory import Setting
from branchwise_pipelines.train.preflight import stand_in


@dataclass(frozen=True)
class NodeRole:
    """The part that one node would take in a run, and in serving its model."""

    workers: int
    workers_here: int
    """0 on a node that does not train."""
    serves: bool


def try_role(recipe: Recipe, role: NodeRole) -> str:
    """Tries each phase of the role, and returns the memory that each needs.

    It reads no data, so it takes each pack to be full and each record to be within `max_tokens`.
    """
    parent = fetch_model(recipe.start_from) if recipe.start_from else None
    spec, tokenizer = describe_model(recipe, parent)
    tuned = parent.tuned_backbone() if parent else None
    config = config_of(spec, tuned)
    machine = preflight.Machine.this()
    train = recipe.for_model(spec).train
    path_tokens = spec.limits.path_tokens
    inference = Compute.for_inference()
    training = Compute.for_training(train.precision)

    planned = []
    if role.workers_here:
        setting = Setting(config, train, role.workers, training)
        packs = [(tune, train.pack_tokens) for tune in dict.fromkeys(stage.tune for stage in train.stages)]
        checkpointing = setting.wants_checkpointing(packs, machine.gpu or machine.host / role.workers_here)
        planned += [preflight.training(setting, *pack, checkpointing, role.workers_here) for pack in packs]
        planned += preflight.finishing(config, path_tokens, recipe.max_tokens or 0, inference)
    if role.serves:
        planned.append(preflight.serving(config, path_tokens, inference))
    if shortfalls := preflight.shortfalls(planned, machine):
        raise BranchwiseError(
            f"It does not fit: {'; '.join(shortfalls)}. docs/large-runs.md says how to need less."
        )

    with stand_in(config, spec, tokenizer) as small:
        small.answer()
        if role.workers_here:
            small.learn(training)
            small.check()
    return "; ".join(map(str, planned))
