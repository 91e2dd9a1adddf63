"""What runs in each training worker."""

import gc
import pickle
from importlib import import_module
from threading import Thread
from typing import Any


def _import_work() -> None:
    gc.disable()  # imports make a million lasting objects, which it would walk again and again
    import_module("branchwise_pipelines.train.worker.loop")
    import_module("transformers.modeling_layers")  # which every backbone is made of
    gc.freeze()
    gc.enable()


def enter(config: dict[str, Any]) -> None:
    """Starts a worker. Ray Train's controller also loads this and its argument, so heavy imports wait."""
    import ray

    # On a thread, so that a worker that gets no job ends at once.
    importing = Thread(target=_import_work, daemon=True)
    importing.start()
    if job := ray.get(config["training_job"]):
        importing.join()
        from branchwise_pipelines.train.worker.loop import work

        work(pickle.loads(job))
