"""The training job's driver: it starts the workers on Ray Train, follows them, and restarts lost ones."""

import logging
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ray import cloudpickle
from ray.train import TrainingFailedError
from ray.util.queue import Empty

from branchwise.artifacts.dataset import Dataset
from branchwise.cluster import session
from branchwise.cluster.resources import wait_until
from branchwise.cluster.session import Cluster
from branchwise.errors import BranchwiseError
from branchwise.lifecycle.encoded import KnownVectors
from branchwise.registry.runs import Run
from branchwise.storage.lock import LockCheck
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.data.records import epoch_size
from branchwise_pipelines.train.data.schedule import exact_stages, stage_lengths
from branchwise_pipelines.train.driver.draft import Draft, create_draft
from branchwise_pipelines.train.driver.early import take_workers
from branchwise_pipelines.train.driver.metrics_logger import MetricsLogger, follow, metrics_file
from branchwise_pipelines.train.driver.workers import Workers
from branchwise_pipelines.train.imports import BACKBONE_PARTS, import_ahead
from branchwise_pipelines.train.job import TrainingJob
from branchwise_pipelines.train.messages import Encoded, Notice, StepReport
from branchwise_pipelines.train.reward import load_rewards
from branchwise_pipelines.train.run_folder import RunFolder, check_state

logger = logging.getLogger(__name__)


def train(
    recipe: Recipe, folder: RunFolder, run: Run, check_lock: LockCheck, will_evaluate: bool
) -> tuple[Draft, KnownVectors]:
    """Does what is left of the run's training. If that ends in an exact fit, its vectors come back too."""
    vectors: dict[str, Any] = {}
    setup = folder.setup()
    recipe = recipe.for_model(setup.manifest.spec)
    recipe.train = recipe.train.with_blend_stage(setup.manifest.spec)
    data = Dataset.at(setup.dataset).manifest()
    exact = exact_stages(recipe.train, setup.manifest.spec)
    planned = stage_lengths(recipe.train, epoch_size(recipe, data.counts["train"]), exact)
    lengths = [length for length in planned if length]
    with MetricsLogger(run, metrics_file(run.id)) as metrics_logger:
        if len(folder.progress().finished) < len(lengths):
            logger.info(
                "Training run %s on %d records with %s",
                run.id,
                data.counts["train"],
                "1 worker" if setup.workers == 1 else f"{setup.workers} workers",
            )
            if (recipe.train.steps or 0) > sum(lengths):
                logger.info(
                    "train.steps is only a cap: this run has %d. For more, raise train.epochs.", sum(lengths)
                )
            job = TrainingJob(recipe, setup, folder, folder.tokenizer(), load_rewards(recipe), will_evaluate)
            attempt = partial(_attempt, job, metrics_logger, sum(lengths), check_lock, vectors)
            _until_done(attempt, recipe, folder)

    kept = folder.progress().finished[-1]
    if kept.ignoring_the_state:
        logger.warning(
            "Warning: the model seems to ignore the state. It answers %s no better than from another "
            "record's state, as far as the validation sample can tell. Train for longer, change the lr, or "
            "check that the state holds the answer.",
            ", ".join(kept.ignoring_the_state),
        )
    return create_draft(recipe, folder), vectors if planned[-1] and len(planned) - 1 in exact else {}


def _until_done(attempt: Callable[[], None], recipe: Recipe, folder: RunFolder) -> None:
    """Restarts lost workers. Ray Train's own retries would also repeat a bad record or a faulty reward."""
    failures = 0
    saved = 0
    while True:
        try:
            attempt()
            return
        except TrainingFailedError as error:
            if branchwise_error := session.unwrapped_error(error):
                raise branchwise_error from None
            worker_errors = getattr(error, "worker_failures", {}).values()
            cause = str(next(iter(worker_errors), error)).strip()
            earlier = saved
            saved = folder.progress().steps_run
            failures = 1 if saved > earlier else failures + 1
            if failures > recipe.train.restarts:
                raise BranchwiseError(
                    f"The workers failed, and {failures - 1} restarts did not help: {cause}\n"
                    f"Once that is mended, go on with --resume {folder.run_id}"
                ) from None
            summary = textwrap.shorten(cause, 200)
            logger.warning("Warning: a worker was lost. Restarting after step %d. Cause: %s", saved, summary)


def _attempt(
    job: TrainingJob,
    metrics_logger: MetricsLogger,
    num_steps: int,
    check_lock: LockCheck,
    vectors: dict[str, Any],
) -> None:
    recipe, folder = job.recipe, job.folder
    saved_step = folder.progress().saved_step
    if saved_step is not None:
        check_state(folder.state(saved_step))
    count = job.setup.workers
    logger.info("Starting the worker%s", "s" * (count > 1))
    workers = take_workers(count) or Workers(recipe.train, count, folder.root / ".ray")
    workers.give(cloudpickle.dumps(replace(job, reports=workers.reports)))
    if job.will_evaluate and Cluster.current().is_embedded:  # this process will, and is idle until then
        import_ahead(BACKBONE_PARTS, "sklearn.feature_extraction.text", "sklearn.linear_model")
    wait_until(
        lambda: workers.result.done() or not workers.reports.empty(),
        "start the worker" if count == 1 else f"start {count} workers",
        recipe.train.wait_minutes,
        f" Raise train.wait_minutes if need be, and go on with --resume {folder.run_id}",
    )
    follow(_read_reports(workers, check_lock, vectors), num_steps, metrics_logger)
    if error := workers.join():
        raise error


def _read_reports(
    workers: Workers, check_lock: LockCheck, vectors: dict[str, Any]
) -> Iterator[Notice | StepReport]:
    """Leaves in `vectors` the latest that came."""
    while not (workers.result.done() and workers.reports.empty()):
        check_lock()  # workers record no progress until their reports are taken
        try:
            report = workers.reports.get(timeout=0.5)
        except Empty:
            continue
        if report is None:
            return
        if isinstance(report, Encoded):
            vectors.clear()
            vectors.update(zip(report.texts, report.vectors, strict=True))
        else:
            yield report
