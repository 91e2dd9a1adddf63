"""Starting the workers on Ray Train. This imports no torch, so they can start while the driver imports it."""

import os
import tempfile
import threading
import uuid
from concurrent.futures import Future

import ray
from ray.train import BackendConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Queue

from branchwise.cluster import ray_compat
from branchwise.cluster.resources import Capacity, beside_the_driver
from branchwise.cluster.session import Cluster
from branchwise.storage.location import Location, open_filesystem
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.same_machine import SameMachineConfig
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


class Workers:
    """One group of workers, which waits for its job."""

    def __init__(self, train: Train, count: int | None, ray_folder: Location | None = None) -> None:
        """Without a folder for Ray Train's files they start early, and leave ingest their CPUs."""
        sizing = Capacity.of_cluster("training").workers(count)
        self.count = sizing.count
        # The queue must outlive any worker's node. It carries the job, the reports, and None at the end.
        self.reports = Queue(actor_options=beside_the_driver())
        self._job = self.reports.actor.get.remote()
        self._scratch = tempfile.TemporaryDirectory()
        self._ray_folder = ray_folder or Location.at(f"{self._scratch.name}/ray")
        variables = _RETURN_FREED_MEMORY if train.zero == 3 else _KEEP_FREED_MEMORY
        each = sizing.each
        if not ray_folder:
            threads = os.environ.get("OMP_NUM_THREADS", f"{each['CPU']:.0f}")
            variables = variables | {"OMP_NUM_THREADS": threads}
            each = {"CPU": 0.001}
        filesystem, path = open_filesystem(str(self._ray_folder))
        trainer = DataParallelTrainer(
            enter,
            train_loop_config={"training_job": self._job},
            backend_config=self._choose_backend(),
            scaling_config=ScalingConfig(
                num_workers=self.count, use_gpu="GPU" in each, resources_per_worker=each
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex,
                storage_path=path,
                storage_filesystem=filesystem,
                worker_runtime_env={"env_vars": variables},
            ),
        )
        if Cluster.current().is_embedded:
            ray_compat.disable_helper_actors(trainer)
        self.result = _fit_in_background(trainer, self.reports)

    def _choose_backend(self) -> BackendConfig:
        if Cluster.current().is_embedded:
            return SameMachineConfig(f"{self._scratch.name}/rendezvous")
        from branchwise_pipelines.train.process_group import ClusterConfig

        return ClusterConfig()

    def give(self, job: bytes | None) -> None:
        """Hands them the pickled job. With none, they end."""
        self.reports.put(job)
        ray.wait([self._job], fetch_local=False)

    def join(self) -> BaseException | None:
        """Waits for their end, and returns the error that it was, if any."""
        error = self.result.exception()
        self.reports.shutdown(force=True)
        self._ray_folder.remove()
        self._scratch.cleanup()
        return error


def _fit_in_background(trainer: DataParallelTrainer, reports: Queue) -> Future[None]:
    """Calls `fit` on a thread. On the main one Ray Train would take over Ctrl-C, and exit with status 0."""
    result: Future[None] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            reports.put(None)
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return result
