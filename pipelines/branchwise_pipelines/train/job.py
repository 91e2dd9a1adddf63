"""The training job's driver: it starts the workers on Ray Train, and shows and logs their progress."""

import logging
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Empty, Queue
from tqdm import tqdm

from branchwise import runtime
from branchwise.datasets import read_manifest
from branchwise.errors import InputError
from branchwise.home import home
from branchwise.model.manifest import Lineage, Manifest
from branchwise.registry import Run
from branchwise_pipelines.model_spec import describe_model
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.distributed import SameMachineConfig
from branchwise_pipelines.train.schedule import stage_lengths
from branchwise_pipelines.train.worker import Assignment, train_worker

DEFAULT_CPU_WORKERS = 2
_BAR = "{desc} {percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"

logger = logging.getLogger(__name__)


def _scaling(workers: int | None) -> ScalingConfig:
    """One worker a GPU. On CPU, two processes outrun one process with twice the threads."""
    gpus, cores = runtime.num_gpus(), runtime.num_cores()
    workers = workers or gpus or min(DEFAULT_CPU_WORKERS, max(1, cores))
    room = gpus or cores + runtime.SPARE_CPUS
    if runtime.is_embedded() and workers > room:
        raise InputError(f"train.workers is {workers}, and this machine has room for {room}. Lower it.")
    threads = max(1, cores // workers) if runtime.is_embedded() else 1
    return ScalingConfig(num_workers=workers, use_gpu=gpus > 0, resources_per_worker={"CPU": threads})


def train(recipe: Recipe, dataset: Path, run: Run) -> Path:
    """Returns the folder of the new, uncalibrated checkpoint."""
    data = read_manifest(dataset)
    if not data.counts["train"]:
        raise InputError("The train split is empty. Give a source a `train` file with more rows.")
    num_steps = sum(stage_lengths(recipe.train, data.counts["train"]))
    scaling = _scaling(recipe.train.workers)
    spec, encoder = describe_model(recipe)
    lineage = Lineage(run_id=run.id, dataset=data.fingerprint, steps=num_steps)
    manifest = Manifest(name=recipe.name, spec=spec, weights="adapter", lineage=lineage)
    out, progress = home() / "checkpoints" / f"{recipe.name}-{run.id}", Queue(actor_options={"num_cpus": 0})

    run.log_settings(recipe.model_dump(mode="json") | {"workers": scaling.num_workers})
    run.log_dataset(recipe.name, dataset, data)
    logger.info("Training on %d records with %d workers", data.counts["train"], scaling.num_workers)
    with tempfile.TemporaryDirectory(dir=home(), prefix=".train-", ignore_cleanup_errors=True) as scratch:
        trainer = TorchTrainer(
            train_worker,
            train_loop_config={"assignment": Assignment(recipe, manifest, encoder, dataset, out, progress)},
            torch_config=(
                SameMachineConfig(rendezvous=f"{scratch}/rendezvous")
                if runtime.is_embedded()
                else TorchConfig()
            ),
            scaling_config=scaling,
            run_config=RunConfig(name=run.id, storage_path=scratch),
        )
        _follow(_fit_in_background(trainer), progress, num_steps, run)
    progress.shutdown()
    return out


def _fit_in_background(trainer: TorchTrainer) -> Future[Any]:
    """On the main thread Ray Train would take over Ctrl-C, and exit with status 0."""
    result: Future[Any] = Future()

    def fit() -> None:
        try:
            result.set_result(trainer.fit())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return result


def _follow(result: Future[Any], progress: Queue, num_steps: int, run: Run) -> None:
    interval = runtime.progress_interval()
    with tqdm(total=num_steps, desc="starting", bar_format=_BAR, mininterval=interval, miniters=1) as bar:
        while not (result.done() and progress.empty()):
            try:
                step, objective, metrics = progress.get(timeout=0.5)
            except Empty:
                continue
            if step == 0:
                bar.reset()  # the time left should not count the workers' start
                continue
            run.log_metrics({f"train.{name}": value for name, value in metrics.items()}, step)
            bar.set_description_str(objective, refresh=False)
            bar.set_postfix_str(
                f"loss {metrics['loss']:.3f}, {metrics['tokens_per_second']:,.0f} tokens/s", False
            )
            bar.update()
    result.result()
