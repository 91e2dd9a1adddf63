"""Running a model over many rows: offline scoring, and predictions for `evaluate` and the gate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from branchwise.cluster import session
from branchwise.cluster.session import Cluster
from branchwise.contract.results import ModelResult

if TYPE_CHECKING:
    from branchwise.lifecycle.predictor import Predictor

RAY_FROM_RECORDS = 5000
ROWS_PER_FILE = 500
# The words answer 500 rows in less time than it takes to hand them to an actor and to write their file.
ROWS_PER_FILE_WITH_WORDS = 10_000


class ScoreResult(ModelResult):
    """What `score` reports: where the scores are, and what became of the rows."""

    out: str
    """The folder of scores."""
    rows: int
    """The number of rows."""
    failed: int
    """The number of bad rows, which have an `error` and no answers."""
    shortened: int
    """The number of states that were truncated to fit."""
    resumed: int
    """The rows that an earlier run had done."""
    ids: list[str]
    """The id columns that were kept."""


@contextmanager
def open_predictor(num_records: int = 0, actors: int | None = None) -> Iterator["Predictor"]:
    """Yields a predictor that runs in this process, or on Ray if there is a cluster or much to do."""
    if actors or num_records >= RAY_FROM_RECORDS or not Cluster.current().is_embedded:
        with session.connected(runs_actor_pools=True):
            from branchwise_pipelines.score.predictor import RayPredictor

            yield RayPredictor(actors)
    else:
        from branchwise.lifecycle.predictor import LocalPredictor

        yield LocalPredictor()
