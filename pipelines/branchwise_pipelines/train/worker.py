"""What every worker runs: a look at what lies ahead, then each stage that is still to do."""

import gc
import logging
import os
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import ray
import torch
import torch.distributed as dist

from branchwise.capacity import require_assigned_gpu
from branchwise.datasets import read_manifest
from branchwise.errors import BranchwiseError
from branchwise.model.backbone import text_config
from branchwise.model.checkpoint import tuned_backbone
from branchwise.model.device import dtype_for
from branchwise.model.render import Renderer
from branchwise_pipelines.preflight import phases
from branchwise_pipelines.preflight.stand_in import stand_in
from branchwise_pipelines.train import memory
from branchwise_pipelines.train.assignment import Assignment
from branchwise_pipelines.train.batches import forest_of, plain_example
from branchwise_pipelines.train.dealing import deal
from branchwise_pipelines.train.distributed import from_every_worker
from branchwise_pipelines.train.news import Note
from branchwise_pipelines.train.pool import Pool
from branchwise_pipelines.train.stage import StageRun
from branchwise_pipelines.train.zero import training_dtype
from branchwise_pipelines.train_settings import Tune

SAVE_MEMORY = "Lower train.pack_tokens, set train.zero=3, add workers or, on GPUs, set train.offload."
_STEPS_SAMPLED = 8


def work(job: Assignment) -> None:
    require_assigned_gpu()
    nodes = from_every_worker(ray.util.get_node_ip_address())
    where = f"The workers are on {', '.join(dict.fromkeys(nodes))}."
    job.tell(Note(where, logging.INFO if len(set(nodes)) > 1 else logging.DEBUG))
    pool, progress = Pool(job.recipe, job.setup.records, job.setup.replayed_records), job.folder.progress()
    pool.check_serves_every_stage()
    packs = list(_largest_packs(job, pool))
    tuned = tuned_backbone(job.setup.parent) if job.setup.parent else None
    config = text_config(tuned or job.setup.manifest.spec.backbone)
    _try_later_phases(job, config)
    checkpointing = _plan_memory(job, config, packs)
    try:
        while len(progress.finished) < len(packs):
            is_last = len(progress.finished) == len(packs) - 1
            progress = StageRun(job, pool, progress, checkpointing, is_last).train()
            gc.collect()  # an engine and its model refer to each other
    except torch.OutOfMemoryError:
        raise BranchwiseError(f"A worker ran out of memory. {SAVE_MEMORY}") from None


def _largest_packs(job: Assignment, pool: Pool) -> Iterator[tuple[Tune, int]]:
    """For each stage, in tokens: of its first steps' packs and the longest record."""
    recipe, renderer, row = job.recipe, Renderer(job.encoder, job.setup.manifest.spec), pool.longest_row()
    longest = plain_example(row, pool.records([row])[0], renderer)
    for index, steps in groupby(pool.steps(), lambda step: step.stage_index):
        packs = [[longest]]
        for step in islice(steps, _STEPS_SAMPLED):
            examples = pool.examples(step, renderer)
            packs.append(deal(examples, dist.get_world_size(), recipe.train.pack_tokens)[0][0])
        yield recipe.train.stages[index].tune, max(forest_of(pack).num_tokens for pack in packs)


def _plan_memory(job: Assignment, config: Any, packs: list[tuple[Tune, int]]) -> bool:
    """Says what a worker needs, and returns whether to use gradient checkpointing."""
    train, on_gpu = job.recipe.train, torch.cuda.is_available()
    setting = memory.Setting(config, train, dist.get_world_size(), training_dtype(train), on_gpu)
    room = min(from_every_worker(memory.room()))
    checkpointing = setting.wants_checkpointing(packs, room)
    need = max((setting.need(*pack, checkpointing) for pack in packs), key=lambda need: need.total)
    how = " with gradient checkpointing" * checkpointing
    job.tell(Note(f"A worker needs about {need} of memory{how}, and has {room / memory.GIB:.1f}."))
    if need.total > room:
        job.tell(Note(f"Warning: this run is unlikely to fit in memory. {SAVE_MEMORY}", logging.WARNING))
    elif on_gpu:
        workers_here = int(os.environ["LOCAL_WORLD_SIZE"])
        stages = [phases.training(setting, *pack, checkpointing, workers_here) for pack in packs]
        for shortfall in phases.shortfalls(stages, phases.Machine.this()):
            job.tell(Note(f"Warning: {shortfall}. Spread the workers over more nodes.", logging.WARNING))
    return checkpointing


def _try_later_phases(job: Assignment, config: Any) -> None:
    """A failure here costs seconds. After training, it would cost the run."""
    spec, train = job.setup.manifest.spec, job.recipe.train
    if job.will_evaluate:
        longest = read_manifest(job.setup.records).tokens.get("max", 0)
        on_gpu = torch.cuda.is_available()
        later = phases.finishing(config, spec.limits.path_tokens, longest, dtype_for("auto"), on_gpu)
        if shortfalls := phases.shortfalls(later, phases.Machine.this()):
            raise BranchwiseError(
                f"The run could train but not finish: {'; '.join(shortfalls)}. Use a larger machine or a "
                "smaller backbone, or only train here, with `branchwise train`."
            )
    with stand_in(config, spec, job.encoder) as small:
        if any(stage.tune != "head" for stage in train.stages):
            small.learn(training_dtype(train))
        if job.will_evaluate:
            small.answer()
            small.check()
