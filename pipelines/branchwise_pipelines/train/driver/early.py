"""Starting a run's workers before the run, so that their imports and the driver's take the same seconds."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from branchwise.cluster import session
from branchwise_pipelines.recipe.schema import Recipe

if TYPE_CHECKING:
    from branchwise_pipelines.train.driver.workers import Workers

_waiting: list["Workers"] = []


@contextmanager
def connected_to_train(recipe: Recipe) -> Iterator[None]:
    """Keeps Ray up inside the block, with the workers that the recipe is likely to need."""
    with session.connected(runs_actor_pools=bool(recipe.teacher)):
        _start(recipe)
        try:
            yield
        except KeyboardInterrupt:
            _waiting.clear()  # the signal may have ended Ray, and a call to it would hang
            raise
        finally:
            take_workers(0)
            gc.unfreeze()  # a notebook's own objects were frozen with the run's imports


def _start(recipe: Recipe) -> None:
    import ray

    from branchwise_pipelines.train.driver.workers import Workers

    # A cluster's nodes and a GPU may be needed first, by others or by a teacher.
    cluster = session.Cluster.current()
    is_free = cluster.is_embedded and "GPU" not in ray.cluster_resources()
    if is_free and (recipe.train.workers or 1) <= cluster.cores() and "transformers" not in sys.modules:
        # Until the backbone is known, a stage with no `tune` may be an encoder's fit, which gets one worker.
        is_tuned = any(
            stage.tune != "head" for stage in recipe.train.stages if "tune" in stage.model_fields_set
        )
        _waiting.append(Workers(recipe.train, recipe.train.workers or (None if is_tuned else 1)))


def take_workers(count: int) -> "Workers | None":
    """Returns the waiting workers, if they are that many. If not, it ends them."""
    workers = _waiting.pop() if _waiting else None
    if workers and workers.count != count:
        workers.give(None)
        workers.join()
        return None
    return workers
