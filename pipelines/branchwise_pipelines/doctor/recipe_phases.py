"""Whether a node can do its part of a recipe: the memory of each phase, and a try of each."""

from branchwise.artifacts.backbones import load_config
from branchwise.errors import BranchwiseError
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import Compute
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train import preflight
from branchwise_pipelines.train.memory import Setting
from branchwise_pipelines.train.preflight import stand_in


def try_phases(recipe: Recipe, workers: int, workers_here: int, serves: bool) -> str:
    """Tries each phase that this node would take part in, and returns the memory that each needs.

    It reads no data, so it takes each pack to be full and each record to be within `max_tokens`.
    """
    parent = fetch_model(recipe.start_from) if recipe.start_from else None
    spec, tokenizer = describe_model(recipe, parent)
    tuned = parent.tuned_backbone() if parent else None
    config = load_config(spec, tuned)
    machine = preflight.Machine.this()
    train = recipe.for_model(spec).train
    path_tokens = spec.limits.path_tokens
    inference = Compute.for_inference()
    training = Compute.for_training(train.precision)

    planned = []
    if workers_here:
        setting = Setting(config, train, workers, training)
        packs = [(tune, train.pack_tokens) for tune in dict.fromkeys(stage.tune for stage in train.stages)]
        checkpointing = setting.wants_checkpointing(packs, machine.gpu or machine.host / workers_here)
        planned += [preflight.training(setting, *pack, checkpointing, workers_here) for pack in packs]
        planned += preflight.finishing(config, path_tokens, recipe.max_tokens or 0, inference)
    if serves:
        planned.append(preflight.serving(config, path_tokens, inference))
    if shortfalls := preflight.shortfalls(planned, machine):
        raise BranchwiseError(
            f"It does not fit: {'; '.join(shortfalls)}. docs/cluster.md says how to need less."
        )

    with stand_in(config, spec, tokenizer) as small:
        small.answer()
        if workers_here:
            small.learn(training)
            small.check()
    return "; ".join(map(str, planned))
