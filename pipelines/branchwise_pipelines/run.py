"""A recipe from end to end: ingest, train, calibrate, evaluate, register. Each needs a connection to Ray."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from branchwise import assessment, runtime
from branchwise.datasets import read_manifest
from branchwise.errors import BranchwiseError, InputError
from branchwise.home import home
from branchwise.model.manifest import Manifest
from branchwise.promotion.gate import champion_of
from branchwise.registry.runs import Run
from branchwise.registry.versions import REPORT, Registry, Version
from branchwise.revision import warn_if_doubtful
from branchwise_pipelines.finishing import Finished, finish, held_out
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.job import rewards_of, train
from branchwise_pipelines.train.run_folder import RunFolder, Setup
from branchwise_pipelines.train.setting_up import check_unchanged, set_up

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


def _check_held_out(setup: Setup) -> None:
    counts, seen = read_manifest(setup.dataset).counts, setup.inherited_states()
    for split in ("calibration", "test"):
        if not counts[split]:
            raise InputError(
                f"The {split} split is empty ({sum(counts.values())} records in all). "
                f"Add rows, raise splits.{split}, or give a source a `{split}` file."
            )
        usable, why = (
            len(held_out(setup.dataset, split, seen)),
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
            registry = Registry()
            task = ray.remote(finish).options(**resources)
            finished: Finished = ray.get(task.remote(checkpoint, dataset, champion_of(registry, recipe.name)))
            warn_if_doubtful(finished.calibration)
            Manifest.read(checkpoint).model_copy(update={"calibration": finished.calibration}).write(
                checkpoint
            )
            earlier = (
                [version for version in registry.versions() if version.run_id == run.id] if resume else []
            )
            version = earlier[0] if earlier else _register(registry, checkpoint, run, folder, finished)
        except (BranchwiseError, ray.exceptions.RayError) as error:
            raise BranchwiseError(
                f"{runtime.own_error(error) or error}\n"
                f"The model is safe in {checkpoint}. To register it, add --resume {run.id}"
            ) from None
    report = home() / "reports" / f"{version.name}-{version.version}.html"
    report.parent.mkdir(exist_ok=True)
    report.write_text(finished.evidence[REPORT], "utf-8")
    failed = [f"{rule.name}: {rule.detail}" for rule in finished.failed]
    if failed:
        logger.warning("Warning: the default policy would not promote it:\n  %s", "\n  ".join(failed))
    places = {"model": version.uri, "checkpoint": str(checkpoint), "dataset": str(dataset), "run_id": run.id}
    verdict = {"report": str(report), "failed_rules": failed, "checks": finished.checks}
    return places | verdict | finished.results["test"] | places


def _register(
    registry: Registry, checkpoint: Path, run: Run, folder: RunFolder, finished: Finished
) -> Version:
    metrics = {
        f"{split}.{name}": own[name]
        for split, own in finished.results.items()
        for name in assessment.HEADLINE
    }
    # After the last step, so that `validation.accuracy` ends its curve and does not begin it.
    run.log_metrics(
        {"temperature": finished.calibration.temperature, **metrics}, folder.progress().last_step + 1
    )
    run.log_document(
        {str(split): own for split, own in finished.results.items()} | {"checks": finished.checks},
        "evaluation.json",
    )
    return registry.register(checkpoint, run, metrics, finished.evidence)
