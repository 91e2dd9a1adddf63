"""What runs in each training worker."""

import pickle
from threading import Thread
from typing import Any

from branchwise_pipelines.train.imports import BACKBONE_PARTS, import_ahead


def enter(config: dict[str, Any]) -> None:
    """Starts a worker. Ray Train's controller also loads this and its argument, so heavy imports wait."""
    import ray

    # On a thread, so that a worker that gets no job ends at once.
    importing = Thread(target=import_ahead, args=(f"{__name__}.loop", BACKBONE_PARTS), daemon=True)
    importing.start()
    if job := ray.get(config["training_job"]):
        importing.join()
        from branchwise_pipelines.train.worker.loop import work

        work(pickle.loads(job))
