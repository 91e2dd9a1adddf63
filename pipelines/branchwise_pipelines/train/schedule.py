"""What each step does, as a pure function of the recipe, the record count and the step's number."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from branchwise_pipelines.recipe import Stage, Train


@dataclass(frozen=True)
class Step:
    number: int
    """From 1, over the whole run."""
    stage: Stage
    lr: float
    sigma: float
    rows: list[int]
    """The global batch, before it is dealt to workers."""


def stage_lengths(train: Train, num_records: int) -> list[int]:
    """Under a cap every stage shrinks in proportion, so each still runs and its rate still decays."""
    wanted = [
        stage.steps or math.ceil(stage.epochs * num_records / min(stage.batch_size, num_records))
        for stage in train.stages
    ]
    if train.steps is None or sum(wanted) <= train.steps:
        return wanted
    lengths = [int(index < train.steps) for index in range(len(wanted))]
    for _ in range(train.steps - sum(lengths)):
        lengths[min(range(len(wanted)), key=lambda index: lengths[index] / wanted[index])] += 1
    return lengths


def steps(train: Train, num_records: int, order: Iterator[int]) -> Iterator[Step]:
    """Batches are consecutive runs of one endless `order`, so no row is dropped."""
    number = 0
    for stage, length in zip(train.stages, stage_lengths(train, num_records), strict=True):
        warmup, size = int(stage.warmup * length), min(stage.batch_size, num_records)
        for index in range(length):
            rate = (index + 1) / (warmup + 1) if index < warmup else (length - index) / (length - warmup)
            sigma = stage.sigma_start + (stage.sigma_end - stage.sigma_start) * index / max(1, length - 1)
            number += 1
            yield Step(number, stage, stage.lr * rate, sigma, list(islice(order, size)))
