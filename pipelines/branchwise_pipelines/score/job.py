"""The scoring job: Ray Data streams chunks of rows to a pool of actors, each with its own engine.

Small files are scored in this process, since Ray would take longer to start than they take.
"""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain

from tqdm import tqdm

from branchwise.cluster import session
from branchwise.cluster.session import Cluster
from branchwise.loading.large import prepare_large
from branchwise_pipelines.cluster.chunks import IsDone, parse_chunks
from branchwise_pipelines.cluster.small_data import read_if_small
from branchwise_pipelines.score import ScoreResult
from branchwise_pipelines.score.folder import ScoreFolder
from branchwise_pipelines.score.plan import ScoringPlan
from branchwise_pipelines.score.scorer import Scorer, ScoringActor

logger = logging.getLogger(__name__)


def score(plan: ScoringPlan, folder: ScoreFolder, actors: int | None = None) -> ScoreResult:
    """Scores the chunks that the folder still lacks."""
    is_done = folder.begin()
    if Cluster.current().is_embedded:
        prepare_large(plan.model, plan.precision)
    # A cluster's head must load no model, and users' code runs in processes of its own.
    needs_ray = actors or plan.mapper.function or not Cluster.current().is_embedded
    chosen = range(len(plan.inputs))
    if not needs_ray and (small := read_if_small(plan.inputs, chosen, folder.rows_per_file, is_done)):
        folder.root.check_is_writable()
        chunks = chain.from_iterable(map(parse_chunks, small.blocks))
        return _follow(plan, folder, map(Scorer(plan, folder).score, chunks))
    with session.connected(runs_actor_pools=True):
        return _follow(plan, folder, _score_on_ray(plan, folder, actors, is_done))


def _score_on_ray(
    plan: ScoringPlan, folder: ScoreFolder, actors: int | None, is_done: IsDone
) -> Iterator[int]:
    from branchwise.cluster.sharing import require_shared
    from branchwise_pipelines.cluster.ray_data import actor_pool, read_chunks

    pool = actor_pool(actors)
    require_shared(folder.root, "--out")
    # Blocks of a byte: Ray would otherwise gather many chunks into one, and give them all to one actor.
    chunks = read_chunks(plan.inputs, range(len(plan.inputs)), folder.rows_per_file, 1, is_done)
    done = chunks.map_batches(
        ScoringActor, fn_constructor_args=(plan, folder), batch_size=1, batch_format="pyarrow", **pool
    )
    return (chunk["rows"] for chunk in done.iter_rows())


def _follow(plan: ScoringPlan, folder: ScoreFolder, sizes: Iterable[int]) -> ScoreResult:
    """Shows the progress. `sizes` yields a chunk's number of rows once it is scored."""
    logger.info("Scoring with %s into %s", plan.model.uri, folder.root)
    scored_now = 0
    with tqdm(desc="Scored", unit=" rows", mininterval=session.progress_interval()) as bar:
        for size in sizes:
            scored_now += size
            bar.update(size)
    return folder.finish(plan, scored_now)
