"""Whether a node can do its part of a recipe: the memory of each phase, and a try of each."""

from dataclasses import dataclass

from branchwise.errors import BranchwiseError
from branchwise.locate import locate
from branchwise.model.backbone import text_config
from branchwise.model.checkpoint import tuned_backbone
from branchwise.model.device import dtype_for
from branchwise_pipelines.model_spec import describe_model
from branchwise_pipelines.preflight import phases
from branchwise_pipelines.preflight.stand_in import stand_in
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.memory import Setting
from branchwise_pipelines.train.zero import training_dtype


@dataclass(frozen=True)
class Part:
    workers: int
    workers_here: int
    """0 on a node that does not train."""
    serves: bool


def try_part(recipe: Recipe, part: Part) -> str:
    """It reads no data, so it takes each pack to be full and each record to be within `max_tokens`."""
    parent = locate(recipe.start_from) if recipe.start_from else None
    spec, encoder = describe_model(recipe, parent)
    tuned = tuned_backbone(parent.folder) if parent and parent.folder else None
    config, machine, train = text_config(tuned or spec.backbone), phases.Machine.this(), recipe.train
    on_gpu, path_tokens, dtype = machine.gpu is not None, spec.limits.path_tokens, dtype_for("auto")

    planned = []
    if part.workers_here:
        setting = Setting(config, train, part.workers, training_dtype(train), on_gpu)
        packs = [(tune, train.pack_tokens) for tune in dict.fromkeys(stage.tune for stage in train.stages)]
        checkpointing = setting.wants_checkpointing(packs, machine.gpu or machine.host / part.workers_here)
        planned += [phases.training(setting, *pack, checkpointing, part.workers_here) for pack in packs]
        planned += phases.finishing(config, path_tokens, recipe.max_tokens or 0, dtype, on_gpu)
    if part.serves:
        planned.append(phases.serving(config, path_tokens, dtype, on_gpu))
    if shortfalls := phases.shortfalls(planned, machine):
        raise BranchwiseError(
            f"It does not fit: {'; '.join(shortfalls)}. docs/large-runs.md says how to need less."
        )

    with stand_in(config, spec, encoder) as small:
        small.answer()
        if part.workers_here:
            small.learn(training_dtype(train))
            small.check()
    return "; ".join(map(str, planned))
