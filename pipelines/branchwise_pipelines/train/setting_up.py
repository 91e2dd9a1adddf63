"""What a run fixes before it trains, and what a resumed run must leave as it was."""

from itertools import chain, islice
from pathlib import Path
from typing import Any

from branchwise import runtime
from branchwise.datasets import MANIFEST, read_manifest, read_records
from branchwise.errors import InputError
from branchwise.evaluation import thresholds
from branchwise.home import home
from branchwise.locate import Located, locate
from branchwise.model.manifest import Lineage, Manifest
from branchwise.model.tokens import TextEncoder
from branchwise.registry.runs import flatten
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.model_spec import describe_model
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.run_folder import Setup

DEFAULT_CPU_WORKERS = 2
_BOUND_RECORDS = 2000
# They change the speed, the memory or the safety of a run, and not its weights.
_FREE_TO_CHANGE = {
    "data_root": True,
    "train": {"workers", "pack_tokens", "gradient_checkpointing", "checkpoint_every", "restarts"},
}


def _num_workers(wanted: int | None) -> int:
    """One worker a GPU. On CPU, two processes outrun one process with twice the threads."""
    gpus, cores = runtime.num_gpus(), runtime.num_cores()
    workers = wanted or gpus or min(DEFAULT_CPU_WORKERS, max(1, cores))
    room = gpus or cores + runtime.SPARE_CPUS
    if runtime.is_embedded() and workers > room:
        raise InputError(f"train.workers is {workers}, and this machine has room for {room}. Lower it.")
    return workers


def _compared(recipe: Recipe) -> dict[str, Any]:
    return flatten(recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE))  # type: ignore[arg-type]


def set_up(recipe: Recipe) -> tuple[Setup, TextEncoder]:
    parent = locate(recipe.start_from) if recipe.start_from else None
    spec, encoder = describe_model(recipe, parent)
    dataset, data = ingest(recipe, model=(spec, encoder))
    if not data.counts["train"]:
        raise InputError("The train split is empty. Give a source a `train` file with more rows.")
    if spec.readouts.choice == "leaf" and any(stage.permutation_weight for stage in recipe.train.stages):
        raise InputError("Leaves cannot tell one order from another, so leave out `permutation_weight`.")
    lineage = Lineage(dataset=data.fingerprint)
    if parent:
        earlier = [*parent.manifest.lineage.earlier_datasets, parent.manifest.lineage.dataset]
        lineage.parent, lineage.earlier_datasets = parent.uri, list(dict.fromkeys(filter(None, earlier)))
    policies = parent.manifest.policies if parent else []
    if recipe.costs:
        records = (record for _, record in islice(read_records(dataset, "train"), _BOUND_RECORDS))
        held_out = (record for _, record in read_records(dataset, "calibration"))
        policies = thresholds.bind(recipe.costs, chain(records, held_out), policies)
    setup = Setup(
        recipe=recipe.model_dump(mode="json"),
        workers=_num_workers(recipe.train.workers),
        dataset=dataset,
        replayed=_old_data(recipe, parent, lineage) if parent and recipe.replay else [],
        parent=parent.folder if parent else None,
        manifest=Manifest(name=recipe.name, spec=spec, weights="none", lineage=lineage, policies=policies),
    )
    return setup, encoder


def _old_data(recipe: Recipe, parent: Located, lineage: Lineage) -> list[Path]:
    mend = "Ingest the old recipe with --out DIR, and set `replay_from` to DIR."
    folders = list(map(Path, recipe.replay_from or ()))
    for fingerprint in () if folders else lineage.earlier_datasets:
        if not (found := sorted((home() / "datasets").glob(f"*-{fingerprint}"))):
            raise InputError(f"{parent.uri} trained on the data set {fingerprint}, which is not here. {mend}")
        folders.append(found[0])
    if not folders:
        raise InputError(f"{parent.uri} has trained on nothing, so nothing can be replayed. Set replay=0.")
    for folder in folders:
        if not ((folder / MANIFEST).is_file() and read_manifest(folder).counts["train"]):
            raise InputError(f"{folder} is not a data set with a train split. {mend}")
    return folders


def check_unchanged(recipe: Recipe, setup: Setup) -> None:
    was, now = _compared(Recipe.model_validate(setup.recipe)), _compared(recipe)
    was["train.workers"], now["train.workers"] = setup.workers, recipe.train.workers or setup.workers
    if changes := [f"{k} was {was.get(k)}, not {now.get(k)}" for k in was | now if was.get(k) != now.get(k)]:
        raise InputError(
            f"The run began with another recipe: {'; '.join(changes[:3])}. Resume it with the same recipe "
            "and overrides, or start a new run."
        )
    for needed in filter(None, [setup.dataset, setup.parent, *setup.replayed]):
        if not needed.is_dir():
            raise InputError(f"The run cannot go on without {needed}. Restore it, or start a new run.")
