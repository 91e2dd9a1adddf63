"""What runs in each training worker."""

import gc
import pickle


def enter(config: dict[str, bytes]) -> None:
    """Starts a worker. Ray Train's controller also loads this and its argument, so heavy imports wait."""
    gc.disable()  # imports make a million lasting objects, which it would walk again and again
    from branchwise_pipelines.train.worker.loop import work

    gc.freeze()
    gc.enable()

    work(pickle.loads(config["training_job"]))
