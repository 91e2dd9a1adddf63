"""The processor time of a training step under `rlcd`, against one under cross-entropy."""

import os
import tempfile
import time
from functools import cache
from itertools import islice
from pathlib import Path

from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.dataset import Dataset
from branchwise.formats.manifest import Manifest
from branchwise.storage.location import Location
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.data.records import TrainingRecords
from branchwise_pipelines.train.process_group import join_group
from branchwise_pipelines.train.run_folder import Progress
from branchwise_pipelines.train.worker import weights
from branchwise_pipelines.train.worker.loop import start_learner


@cache
def _join_alone() -> tempfile.TemporaryDirectory[str]:
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    folder = tempfile.TemporaryDirectory()
    join_group(f"{folder.name}/rendezvous", 60, rank=0, world_size=1)
    return folder


def time_steps(recipes: list[Recipe], checkpoint: Path, dataset: str, count: int) -> dict[str, list[float]]:
    """Returns the second recipe's time over the first's, for `count` steps that they take in turns."""
    _join_alone()
    start = Checkpoint(checkpoint)
    learners = []
    plans = []
    for recipe in recipes:
        stage = recipe.train.stages[0]
        model = weights.load(start, Manifest.read(checkpoint).spec, start.tokenizer(), recipe, stage.tune)
        records = TrainingRecords(recipe, Dataset(Location(dataset)), [])
        learners.append(start_learner(recipe, records, stage, model, None))
        plans.append(list(islice(records.steps(), count + 1)))

    def take_turns() -> list[float]:
        ratios = []
        for steps in zip(*plans, strict=True):
            times = [time.process_time()]
            for learner, step in zip(learners, steps, strict=True):
                learner.take(step, Progress(), {})
                times.append(time.process_time())
            ratios.append((times[2] - times[1]) / (times[1] - times[0]))
        return ratios[1:]  # the first is a warm-up

    ratios = {"A step": take_turns()}
    if stage.tune == "head":
        ratios["A step on features that are kept from an earlier epoch"] = take_turns()
    return ratios
