"""A recipe from end to end: ingest, train, calibrate, evaluate, register. Each needs a connection to Ray."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from branchwise import assessment, runtime
from branchwise.capacity import Capacity
from branchwise.datasets import read_manifest
from branchwise.errors import BranchwiseError, InputError
from branchwise.home import link_tree
from branchwise.model.manifest import Calibration, Manifest
from branchwise.promotion.gate import champion_of
from branchwise.promotion.review import Champion
from branchwise.registry.aliases import CHAMPION, Aliases, check_names
from branchwise.registry.runs import Run
from branchwise.registry.versions import REPORT, Registry, Version
from branchwise.revision import warn_if_doubtful
from branchwise.storage import VARIABLE, Place, storage
from branchwise_pipelines.finishing import Finished, finish, held_out
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.sharing import require_shared, require_tracking_server
from branchwise_pipelines.train.job import rewards_of, train
from branchwise_pipelines.train.lock import Check
from branchwise_pipelines.train.run_folder import RunFolder, Setup
from branchwise_pipelines.train.setting_up import check_unchanged, set_up

logger = logging.getLogger(__name__)


@contextmanager
def _running(
    recipe: Recipe, resume: str | None, name: str | None, check: Callable[[Setup], None] | None = None
) -> Iterator[tuple[RunFolder, Run, Check]]:
    """A new run, or the one to resume. `check` sees its data set before any training."""
    rewards_of(recipe)  # a faulty file is reported before the run begins
    require_shared(storage(), VARIABLE)
    require_tracking_server()
    if resume is None and name and (resume := RunFolder.id_of(name)):
        logger.info("There is a run named %s. It goes on, with the data that it began with.", name)
    folder = RunFolder.find(resume) if resume is not None else None
    if folder:
        check_unchanged(recipe, setup := folder.setup())
    else:
        setup, encoder = set_up(recipe)
    if check:
        check(setup)
    with ExitStack() as stack:
        if folder:
            check_lock = stack.enter_context(folder.locked())
        run = stack.enter_context((registry := Registry()).run(recipe.name, resume))
        logger.info("MLflow run: %s", registry.link_to(run) or run.id)
        if not folder:
            run.log_settings(setup.recipe | {"workers": setup.workers})
            run.log_dataset(recipe.name, setup.dataset, read_manifest(Place(setup.dataset)))
            setup.manifest.lineage.run_id = run.id
            folder = RunFolder.create(run.id, setup, encoder, name)
            check_lock = stack.enter_context(folder.locked())
        try:
            yield folder, run, check_lock
        except KeyboardInterrupt:
            logger.warning("To go on from the last checkpoint, add --resume %s", run.id)
            raise


def train_recipe(recipe: Recipe, resume: str | None = None, name: str | None = None) -> dict[str, Any]:
    with _running(recipe, resume, name) as (folder, run, check_lock):
        checkpoint = train(recipe, folder, run, check_lock, will_evaluate=False)
    progress = folder.progress()
    return {
        "checkpoint": str(checkpoint),
        "dataset": folder.setup().dataset,
        "run_id": run.id,
        "steps": progress.steps_run,
        "kept_step": progress.finished[-1].step,
        **{f"validation_{name}": value for name, value in progress.finished[-1].metrics.items()},
    }


def _check_held_out(setup: Setup) -> None:
    counts, seen = read_manifest(setup.records).counts, setup.inherited_states()
    for split in ("calibration", "test"):
        if not counts[split]:
            raise InputError(
                f"The {split} split is empty ({sum(counts.values())} records in all). "
                f"Add rows, raise splits.{split}, or give a source a `{split}` file."
            )
        usable, why = (
            len(held_out(setup.records, split, seen)),
            "have only feedback, or were trained on already",
        )
        if not usable:
            raise InputError(
                f"All the {split} records {why}. Give a source a `{split}` file of new, labelled rows, "
                "or use `branchwise train`."
            )
        if left_out := counts[split] - usable:
            logger.warning("Warning: %d %s records %s, and are left out.", left_out, split, why)


def run_recipe(recipe: Recipe, resume: str | None = None, name: str | None = None) -> dict[str, Any]:
    check_names(alias := recipe.promote_to or CHAMPION, None)
    with _running(recipe, resume, name, _check_held_out) as (folder, run, check_lock):
        checkpoint = train(recipe, folder, run, check_lock, will_evaluate=True)
        dataset = Place(folder.setup().dataset)

        logger.info("Calibrating and evaluating")
        try:
            registry = Registry()
            champion = champion_of(registry, recipe.name, alias)
            finished: Finished = Capacity.of_cluster("training").run(finish, checkpoint, dataset, champion)
            check_lock()
            warn_if_doubtful(finished.calibration)
            checkpoint = _calibrated(checkpoint, finished.calibration)
            earlier = [own for own in registry.versions() if own.run_id == run.id] if resume or name else []
            version = (
                earlier[0] if earlier else _register(registry, checkpoint.local(), run, folder, finished)
            )
        except (BranchwiseError, ray.exceptions.RayError) as error:
            raise BranchwiseError(
                f"{runtime.own_error(error) or error}\n"
                f"The model is safe in {checkpoint}. To register it, add --resume {run.id}"
            ) from None
    report = storage() / "reports" / f"{version.name}-{version.version}.html"
    report.write_bytes(finished.evidence[REPORT].encode())
    failed = [f"{rule.name}: {rule.detail}" for rule in finished.failed]
    if failed:
        logger.warning("Warning: the default policy would not promote it:\n  %s", "\n  ".join(failed))
    places = {"model": version.uri, "checkpoint": str(checkpoint), "dataset": str(dataset), "run_id": run.id}
    verdict: dict[str, Any] = {"report": str(report), "failed_rules": failed, "checks": finished.checks}
    if recipe.promote_to:
        verdict["promoted"] = not failed
        if not failed:
            _promote(registry, version, alias, champion)
    return places | verdict | finished.results["test"] | places


def _promote(registry: Registry, version: Version, alias: str, judged_against: Champion | None) -> None:
    aliases = Aliases(registry, version.name)
    if any(move.version == version.version for move in aliases.history(alias)):
        # The run is being repeated, and must not undo a rollback or a later promotion.
        logger.info("%s has been the %s before, so the alias stays where it is.", version.uri, alias)
        return
    previous = registry.resolve(judged_against.uri).version if judged_against else None
    if previous != version.version:
        aliases.promote(
            alias, version.version, previous, "Its recipe says so, and the default policy passed it."
        )
    replaced = f", in place of {judged_against.uri}" if judged_against and previous != version.version else ""
    logger.info("The gate passed %s. It is now the %s%s.", version.uri, alias, replaced)


def _calibrated(checkpoint: Place, calibration: Calibration) -> Place:
    """A folder in a store cannot be changed in one step, so there it gets a sibling."""
    manifest = Manifest.read(folder := checkpoint.local()).model_copy(update={"calibration": calibration})
    if checkpoint.is_path:
        manifest.write(folder)
        return checkpoint
    if not (sibling := checkpoint.parent / f"{checkpoint.name}-calibrated").is_whole():
        with sibling.written() as scratch:
            link_tree(folder, scratch)
            manifest.write(scratch)
    return sibling


def _register(
    registry: Registry, checkpoint: Path, run: Run, folder: RunFolder, finished: Finished
) -> Version:
    metrics = {
        f"{split}.{name}": own[name]
        for split, own in finished.results.items()
        for name in (*assessment.HEADLINE, "questions")
    }
    # After the last step, so that `validation.accuracy` ends its curve and does not begin it.
    run.log_metrics(
        {"temperature": finished.calibration.temperature, **metrics}, folder.progress().last_step + 1
    )
    run.log_document(
        {str(split): own for split, own in finished.results.items()} | {"checks": finished.checks},
        "evaluation.json",
    )
    version = registry.register(checkpoint, run, metrics, finished.evidence)
    registry.note_verdict(version, has_passed=not finished.failed)
    return version
