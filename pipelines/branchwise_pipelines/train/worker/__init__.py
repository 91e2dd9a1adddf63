"""What runs in each training worker."""

import pickle


def enter(config: dict[str, bytes]) -> None:
    """Ray Train's controller also loads this and its argument, so the heavy imports wait until here."""
    from branchwise_pipelines.train.worker.loop import work

    work(pickle.loads(config["assignment"]))
