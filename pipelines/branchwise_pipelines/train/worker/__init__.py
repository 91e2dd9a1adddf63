"""What runs in each training worker."""

import pickle


def enter(config: dict[str, bytes]) -> None:
    """Starts a worker. Ray Train's controller also loads this and its argument, so heavy imports wait."""
    from branchwise_pipelines.train.worker.loop import work

    work(pickle.loads(config["training_job"]))
