"""What a worker checks before its first step: its memory, and the run's later phases."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import ray

from branchwise.errors import BranchwiseError
from branchwise.model.compute import Compute
from branchwise.model.family import get_family
from branchwise.quality.checks import suite
from branchwise_pipelines.recipe.training import Tune
from branchwise_pipelines.train import memory, preflight
from branchwise_pipelines.train.data.batches import count_tokens, plain_example
from branchwise_pipelines.train.data.packing import pack_rounds
from branchwise_pipelines.train.data.records import TrainingRecords
from branchwise_pipelines.train.job import TrainingJob
from branchwise_pipelines.train.messages import Notice
from branchwise_pipelines.train.preflight import stand_in
from branchwise_pipelines.train.ranks import from_every_worker, world_size

SAVE_MEMORY = "Lower train.pack_tokens, set train.zero=3, add workers or, on GPUs, set train.offload."
_STEPS_SAMPLED = 8
_EXACT_ROWS_SAMPLED = 256


def largest_packs(job: TrainingJob, training_records: TrainingRecords) -> Iterator[tuple[Tune, int]]:
    """Yields each stage's `tune` and largest pack in tokens, of its first steps and the longest record."""
    spec = job.setup.manifest.spec
    recipe = job.recipe
    renderer = get_family(spec).renderer(spec, job.tokenizer)
    row = training_records.longest_row()
    longest = plain_example(row, training_records.records([row])[0], renderer)
    for index, steps in groupby(training_records.steps(), lambda step: step.stage_index):
        packs = [[longest]]
        for step in islice(steps, _STEPS_SAMPLED):
            rows = step.rows[:_EXACT_ROWS_SAMPLED] if step.is_exact else step.rows
            examples = training_records.examples(replace(step, rows=rows), renderer)
            rounds = pack_rounds(examples, world_size(), recipe.train.pack_tokens)
            packs.append(rounds[0][0])
        yield recipe.train.stages[index].tune, max(count_tokens(pack) for pack in packs)


def plan_memory(job: TrainingJob, config: Any, packs: list[tuple[Tune, int]]) -> bool:
    """Says what a worker needs, and returns whether to use gradient checkpointing."""
    train = job.recipe.train
    compute = Compute.for_training(train.precision)
    setting = memory.Setting(config, train, world_size(), compute)
    capacity = min(from_every_worker(memory.measure_capacity(compute)))
    checkpointing = setting.wants_checkpointing(packs, capacity)
    need = max((setting.need(*pack, checkpointing) for pack in packs), key=lambda need: need.total)
    how = " with gradient checkpointing" if checkpointing else ""
    job.tell(Notice(f"A worker needs about {need} of memory{how}, and has {capacity / memory.GIB:.1f}."))
    if need.total > capacity:
        job.tell(Notice(f"Warning: this run is unlikely to fit in memory. {SAVE_MEMORY}", logging.WARNING))
    elif compute.is_gpu:
        workers_here = int(os.environ["LOCAL_WORLD_SIZE"])
        stages = [preflight.training(setting, *pack, checkpointing, workers_here) for pack in packs]
        for shortfall in preflight.shortfalls(stages, preflight.Machine.this()):
            job.tell(Notice(f"Warning: {shortfall}. Spread the workers over more nodes.", logging.WARNING))
    return checkpointing


def try_later_phases(job: TrainingJob, config: Any) -> None:
    """Tries each phase on a stand-in. A failure here costs seconds; after training, it would cost the run."""
    spec = job.setup.manifest.spec
    train = job.recipe.train
    if job.will_evaluate:
        longest = job.setup.fetch_dataset().manifest().tokens.get("max", 0)
        later = preflight.finishing(config, spec.limits.path_tokens, longest, Compute.for_inference())
        if shortfalls := preflight.shortfalls(later, preflight.Machine.this()):
            raise BranchwiseError(
                f"The run could train but not finish: {'; '.join(shortfalls)}. Use a larger machine or a "
                "smaller backbone, or only train here, with `branchwise train`."
            )
    # Two things can fail: a GPU's kernels, and a context too short for the checks' own requests.
    if not ray.get_gpu_ids() and spec.limits.path_tokens >= suite.ADDED_TOKENS:
        return
    with stand_in(config, spec, job.tokenizer) as small:
        if any(stage.tune != "head" for stage in train.stages):
            small.learn(Compute.for_training(train.precision))
        if job.will_evaluate:
            small.answer()
            small.check()
