"""What a run fixes before it trains, and what a resumed run must leave as it was."""

import logging
from itertools import chain, islice
from pathlib import Path
from typing import Any

from branchwise.datasets import MANIFEST, read_manifest, read_records
from branchwise.errors import InputError
from branchwise.evaluation import thresholds
from branchwise.locate import Located, locate
from branchwise.model.manifest import Lineage, Manifest
from branchwise.model.tokens import TextEncoder
from branchwise.registry.runs import flatten
from branchwise.storage import Place, storage
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.model_spec import describe_model
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.questions import inherited_costs, questions_of, with_inherited
from branchwise_pipelines.train.run_folder import Setup
from branchwise_pipelines.train.workforce import workforce

_BOUND_RECORDS = 2000
# They change the speed, the memory or the safety of a run, and not its weights.
_FREE_TO_CHANGE = {
    "data_root": True,
    "promote_to": True,
    "train": {
        "workers",
        "pack_tokens",
        "gradient_checkpointing",
        "checkpoint_every",
        "restarts",
        "wait_minutes",
    },
}

logger = logging.getLogger(__name__)


def _compared(recipe: Recipe) -> dict[str, Any]:
    """A function goes by its file's name, since each job unpacks it in a folder of its own."""
    keys = flatten(recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE))  # type: ignore[arg-type]
    is_function = (".reward", ".function")
    return {key: Path(own).name if own and key.endswith(is_function) else own for key, own in keys.items()}


def set_up(recipe: Recipe) -> tuple[Setup, TextEncoder]:
    for key, readers in recipe.train.idle_keys().items():
        logger.warning("Warning: `%s` does nothing without `objective: %s`.", key, " or ".join(readers))
    workers = workforce(recipe.train.workers, must_fit=True).count
    parent = locate(recipe.start_from) if recipe.start_from else None
    spec, encoder = describe_model(recipe, parent)
    dataset, data = ingest(recipe, model=(spec, encoder))
    if not data.counts["train"]:
        raise InputError("The train split is empty. Give a source a `train` file with more rows.")
    if spec.readouts.choice == "leaf" and any(stage.permutation_weight for stage in recipe.train.stages):
        raise InputError("Leaves cannot tell one order from another, so leave out `permutation_weight`.")
    lineage = Lineage(dataset=data.fingerprint)
    spec.questions = questions = questions_of(recipe, dataset.local())
    policies = []
    if parent:
        spec.questions = with_inherited(questions, parent)
        policies = inherited_costs(recipe, questions, parent)
        earlier = [*parent.manifest.lineage.earlier_datasets, parent.manifest.lineage.dataset]
        lineage.parent, lineage.earlier_datasets = parent.uri, list(dict.fromkeys(filter(None, earlier)))
    if recipe.costs:
        records = (record for _, record in islice(read_records(dataset.local(), "train"), _BOUND_RECORDS))
        held_out = (record for _, record in read_records(dataset.local(), "calibration"))
        policies = thresholds.bind(recipe.costs, chain(records, held_out), policies)
    setup = Setup(
        recipe=recipe.model_dump(mode="json"),
        workers=workers,
        dataset=str(dataset),
        replayed=_old_data(recipe, parent, lineage) if parent and recipe.replay else [],
        parent_found_at=parent.folder if parent else None,
        manifest=Manifest(name=recipe.name, spec=spec, weights="none", lineage=lineage, policies=policies),
    )
    return setup, encoder


def _old_data(recipe: Recipe, parent: Located, lineage: Lineage) -> list[str]:
    mend = "Ingest the old recipe with --out DIR, and set `replay_from` to DIR."
    folders, datasets = list(map(Place.at, recipe.replay_from or ())), storage() / "datasets"
    for fingerprint in () if folders else lineage.earlier_datasets:
        if not (found := sorted(name for name in datasets.names() if name.endswith(f"-{fingerprint}"))):
            raise InputError(f"{parent.uri} trained on the data set {fingerprint}, which is not here. {mend}")
        folders.append(datasets / found[0])
    if not folders:
        raise InputError(f"{parent.uri} has trained on nothing, so nothing can be replayed. Set replay=0.")
    for folder in folders:
        if not ((folder / MANIFEST).is_file() and read_manifest(folder).counts["train"]):
            raise InputError(f"{folder} is not a data set with a train split. {mend}")
    return list(map(str, folders))


def check_unchanged(recipe: Recipe, setup: Setup) -> None:
    was, now = _compared(Recipe.model_validate(setup.recipe)), _compared(recipe)
    was["train.workers"], now["train.workers"] = setup.workers, recipe.train.workers or setup.workers
    if changes := [f"{k} was {was.get(k)}, not {now.get(k)}" for k in was | now if was.get(k) != now.get(k)]:
        raise InputError(
            f"The run began with another recipe: {'; '.join(changes[:3])}. Resume it with the same recipe "
            "and overrides, or start a new run."
        )
    for needed in filter(None, [setup.dataset, setup.parent, *setup.replayed]):
        if not Place.at(needed).exists():
            raise InputError(f"The run cannot go on without {needed}. Restore it, or start a new run.")
