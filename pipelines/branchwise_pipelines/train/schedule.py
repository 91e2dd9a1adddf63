"""What each step does, as a pure function of the recipe, the record count and the step's number."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from branchwise_pipelines.train_settings import Stage, Train


@dataclass(frozen=True)
class Step:
    number: int
    """From 1, over the whole run."""
    stage: Stage
    stage_index: int
    lr: float
    head_lr: float
    sigma: float
    rows: list[int]
    """The global batch, before it is dealt to workers."""
    validates: bool
    ends_stage: bool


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


def _rate(stage: Stage, index: int, length: int) -> float:
    warmup = int(stage.warmup * length)
    if index < warmup:
        return (index + 1) / (warmup + 1)
    left = (length - index) / (length - warmup)
    return {"linear": left, "cosine": math.sin(left * math.pi / 2) ** 2, "none": 1.0}[stage.decay]


def steps(train: Train, num_records: int, order: Iterator[int], num_validation: int = 0) -> Iterator[Step]:
    """Batches are consecutive runs of one endless `order`, so no row is dropped."""
    number = 0
    for position, length in enumerate(stage_lengths(train, num_records)):
        stage = train.stages[position]
        size = min(stage.batch_size, num_records)
        # By default, never so often that validating costs over a quarter of the training.
        affordable = 2 * min(num_validation, train.validation_records) // size
        interval = stage.validate_every or max(math.ceil(length / (20 if stage.patience else 5)), affordable)
        for index in range(length):
            rate = _rate(stage, index, length)
            number += 1
            yield Step(
                number,
                stage,
                position,
                lr=stage.lr * rate,
                head_lr=(stage.head_lr or stage.lr) * rate,
                sigma=stage.sigma_start + (stage.sigma_end - stage.sigma_start) * index / max(1, length - 1),
                rows=list(islice(order, size)),
                validates=(index + 1) % interval == 0 or index + 1 == length,
                ends_stage=index + 1 == length,
            )
