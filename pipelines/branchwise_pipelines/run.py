"""A recipe from end to end: ingest, train, calibrate, evaluate, register. Each needs a connection to Ray."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from branchwise import assessment, evaluation, runtime
from branchwise.datasets import Split, read_manifest, read_records
from branchwise.errors import BranchwiseError, InputError
from branchwise.locate import locate
from branchwise.model.checkpoint import trained_states
from branchwise.model.manifest import Calibration, Manifest
from branchwise.registry import Registry, Run, Version
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.job import rewards_of, train
from branchwise_pipelines.train.run_folder import RunFolder, Setup
from branchwise_pipelines.train.setting_up import check_unchanged, set_up

HELD_OUT: tuple[Split, ...] = ("calibration", "validation", "test")

logger = logging.getLogger(__name__)


@contextmanager
def _running(
    recipe: Recipe, resume: str | None, check: Callable[[Setup], None] | None = None
) -> Iterator[tuple[RunFolder, Run]]:
    """A new run, or the one to resume. `check` sees its data set before any training."""
    rewards_of(recipe)  # a faulty file is reported before the run begins
    folder = RunFolder.find(resume) if resume is not None else None
    if folder:
        check_unchanged(recipe, setup := folder.setup())
    else:
        setup, encoder = set_up(recipe)
    if check:
        check(setup)
    with ExitStack() as stack:
        if folder:
            stack.enter_context(folder.locked())
        run = stack.enter_context(Registry().run(recipe.name, resume))
        if not folder:
            run.log_settings(setup.recipe | {"workers": setup.workers})
            run.log_dataset(recipe.name, setup.dataset, read_manifest(setup.dataset))
            setup.manifest.lineage.run_id = run.id
            folder = RunFolder.create(run.id, setup, encoder)
            stack.enter_context(folder.locked())
        try:
            yield folder, run
        except KeyboardInterrupt:
            logger.warning("To go on from the last checkpoint, add --resume %s", run.id)
            raise


def train_recipe(recipe: Recipe, resume: str | None = None) -> dict[str, Any]:
    with _running(recipe, resume) as (folder, run):
        checkpoint = train(recipe, folder, run)
    progress = folder.progress()
    return {
        "checkpoint": str(checkpoint),
        "dataset": str(folder.setup().dataset),
        "run_id": run.id,
        "steps": progress.steps_run,
        "kept_step": progress.finished[-1].step,
        **{f"validation_{name}": value for name, value in progress.finished[-1].metrics.items()},
    }


def _unseen(dataset: Path, split: Split, seen: set[int]) -> assessment.Placed:
    """A model that starts from another may have met held-out states already."""
    records, _ = assessment.labelled_only(read_records(dataset, split))
    return [(place, record) for place, record in records if record.state_hash() not in seen]


def _assess(checkpoint: Path, dataset: Path) -> tuple[Calibration, dict[str, Any]]:
    engine, seen = locate(checkpoint).engine(), trained_states(checkpoint)
    predictions = {split: assessment.predict(engine, _unseen(dataset, split, seen)) for split in HELD_OUT}
    calibration = assessment.fit(predictions["calibration"])
    return calibration, {
        split: evaluation.evaluate(rows, calibration.temperature)
        for split, rows in predictions.items()
        if rows
    }


def _check_held_out(setup: Setup) -> None:
    counts, seen = read_manifest(setup.dataset).counts, setup.inherited_states()
    for split in ("calibration", "test"):
        if not counts[split]:
            raise InputError(
                f"The {split} split is empty ({sum(counts.values())} records in all). "
                f"Add rows, raise splits.{split}, or give a source a `{split}` file."
            )
        usable, why = (
            len(_unseen(setup.dataset, split, seen)),
            "have only feedback, or were trained on already",
        )
        if not usable:
            raise InputError(
                f"All the {split} records {why}. Give a source a `{split}` file of new, labelled rows, "
                "or use `branchwise train`."
            )
        if left_out := counts[split] - usable:
            logger.warning("Warning: %d %s records %s, and are left out.", left_out, split, why)


def run_recipe(recipe: Recipe, resume: str | None = None) -> dict[str, Any]:
    with _running(recipe, resume, _check_held_out) as (folder, run):
        checkpoint, dataset = train(recipe, folder, run), folder.setup().dataset

        logger.info("Calibrating and evaluating")
        # A task, because on a cluster the driver is on a head node that must load no model.
        resources = {
            "num_cpus": runtime.num_cores() if runtime.is_embedded() else 1,
            "num_gpus": min(1, runtime.num_gpus()),
        }
        try:
            calibration, reports = ray.get(
                ray.remote(_assess).options(**resources).remote(checkpoint, dataset)
            )
            assessment.warn_if_doubtful(calibration)
            Manifest.read(checkpoint).model_copy(update={"calibration": calibration}).write(checkpoint)
            version = _register(checkpoint, run, folder, reports, is_resumed=resume is not None)
        except (BranchwiseError, ray.exceptions.RayError) as error:
            raise BranchwiseError(
                f"{error}\nThe model is safe in {checkpoint}. To register it, add --resume {run.id}"
            ) from None
    return {
        "model": version.uri,
        "checkpoint": str(checkpoint),
        "dataset": str(dataset),
        "run_id": run.id,
        "temperature": calibration.temperature,
        **reports["test"],
    }


def _register(
    checkpoint: Path, run: Run, folder: RunFolder, reports: dict[str, Any], is_resumed: bool
) -> Version:
    registry = Registry()
    if is_resumed and (earlier := [version for version in registry.versions() if version.run_id == run.id]):
        return earlier[0]
    metrics = {
        f"{split}.{name}": report[name] for split, report in reports.items() for name in assessment.HEADLINE
    }
    # After the last step, so that `validation.accuracy` ends its curve and does not begin it.
    last_step = folder.progress().last_step
    run.log_metrics({"temperature": Manifest.read(checkpoint).temperature, **metrics}, last_step + 1)
    run.log_document(reports, "evaluation.json")
    return registry.register(checkpoint, run, metrics)
