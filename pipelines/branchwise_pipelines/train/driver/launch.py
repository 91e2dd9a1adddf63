"""The training job's driver: it starts the workers on Ray Train, follows them, and restarts lost ones."""

import logging
import tempfile
import textwrap
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ray import cloudpickle
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.util.queue import Empty, Queue

from branchwise.artifacts.dataset import Dataset
from branchwise.cluster import session
from branchwise.cluster.resources import Capacity, beside_the_driver, wait_until
from branchwise.cluster.session import Cluster
from branchwise.errors import BranchwiseError
from branchwise.registry.runs import Run
from branchwise.storage.location import open_filesystem
from branchwise.storage.lock import LockCheck
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.data.records import epoch_size
from branchwise_pipelines.train.data.schedule import exact_stages, stage_lengths
from branchwise_pipelines.train.driver.draft import Draft, create_draft
from branchwise_pipelines.train.driver.metrics_logger import MetricsLogger, follow, metrics_file
from branchwise_pipelines.train.job import TrainingJob
from branchwise_pipelines.train.messages import Notice, StepReport
from branchwise_pipelines.train.process_group import ClusterConfig, SameMachineConfig
from branchwise_pipelines.train.reward import load_rewards
from branchwise_pipelines.train.run_folder import RunFolder, check_state
from branchwise_pipelines.train.worker import enter

# Otherwise glibc returns each step's activations to the system, and faults them in again at the next.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_TOP_PAD_": str(2**26),  # training has a thread of its own, whose heaps ignore that threshold
    "THP_MEM_ALLOC_ENABLE": "1",  # for tensors past the first threshold, such as the embeddings' gradient
}
# ZeRO-3 is chosen to save memory, and its gathered weights would leave gigabytes of holes in the heap.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**20), "THP_MEM_ALLOC_ENABLE": "1"}

logger = logging.getLogger(__name__)


def train(recipe: Recipe, folder: RunFolder, run: Run, check_lock: LockCheck, will_evaluate: bool) -> Draft:
    """Does what is left of the run's training."""
    setup = folder.setup()
    recipe = recipe.for_model(setup.manifest.spec)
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
            _until_done(lambda: _attempt(job, metrics_logger, sum(lengths), check_lock), recipe, folder)

    kept = folder.progress().finished[-1]
    if kept.ignoring_the_state:
        logger.warning(
            "Warning: the model seems to ignore the state. It answers %s no better than from another "
            "record's state, as far as the validation sample can tell. Train for longer, change the lr, or "
            "check that the state holds the answer.",
            ", ".join(kept.ignoring_the_state),
        )
    return create_draft(recipe, folder)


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


def _attempt(job: TrainingJob, metrics_logger: MetricsLogger, num_steps: int, check_lock: LockCheck) -> None:
    recipe, folder = job.recipe, job.folder
    saved_step = folder.progress().saved_step
    if saved_step is not None:
        check_state(folder.state(saved_step))
    # The queue must outlive any worker's node.
    reports = Queue(actor_options=beside_the_driver())
    workers = Capacity.of_cluster("training").workers(job.setup.workers)
    ray_folder = folder.root / ".ray"
    allocator = _RETURN_FREED_MEMORY if recipe.train.zero == 3 else _KEEP_FREED_MEMORY
    filesystem, path = open_filesystem(str(ray_folder))
    with tempfile.TemporaryDirectory() as scratch:
        trainer = TorchTrainer(
            enter,
            train_loop_config={"training_job": cloudpickle.dumps(replace(job, reports=reports))},
            torch_config=SameMachineConfig(rendezvous=f"{scratch}/rendezvous")
            if Cluster.current().is_embedded
            else ClusterConfig(),
            scaling_config=ScalingConfig(
                num_workers=workers.count, use_gpu="GPU" in workers.each, resources_per_worker=workers.each
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex,
                storage_path=path,
                storage_filesystem=filesystem,
                worker_runtime_env={"env_vars": allocator},
            ),
        )
        logger.info("Starting the worker%s", "s" * (workers.count > 1))
        result = _fit_in_background(trainer)
        wait_until(
            lambda: result.done() or not reports.empty(),
            "start the worker" if workers.count == 1 else f"start {workers.count} workers",
            recipe.train.wait_minutes,
            f" Raise train.wait_minutes if need be, and go on with --resume {folder.run_id}",
        )
        follow(_read_reports(result, reports, check_lock), num_steps, metrics_logger)
    reports.shutdown()
    ray_folder.remove()
    result.result()


def _fit_in_background(trainer: TorchTrainer) -> Future[Any]:
    """Calls `fit` on a thread. On the main one Ray Train would take over Ctrl-C, and exit with status 0."""
    result: Future[Any] = Future()

    def fit() -> None:
        try:
            result.set_result(trainer.fit())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return result


def _read_reports(
    result: Future[Any], reports: Queue, check_lock: LockCheck
) -> Iterator[Notice | StepReport]:
    while not (result.done() and reports.empty()):
        check_lock()  # workers record no progress until their reports are taken
        with suppress(Empty):
            yield reports.get(timeout=0.5)
