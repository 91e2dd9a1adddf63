"""What each step does and which rows it takes, as a pure function of the recipe and the record count."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from branchwise.model.spec import ModelSpec
from branchwise.rows.source import Source
from branchwise_pipelines.recipe.training import Stage, Train


@dataclass(frozen=True)
class Step:
    """One optimizer step: its stage, its rates and its rows."""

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
    is_exact: bool = False
    """Whether it is a whole stage, fitted to convergence on an epoch's rows."""


def exact_stages(train: Train, spec: ModelSpec) -> list[int]:
    return [position for position, stage in enumerate(train.stages) if stage.is_solved_exactly(spec)]


def stage_lengths(train: Train, num_records: int, exact: Collection[int] = ()) -> list[int]:
    """Returns each stage's steps. Under a cap all shrink in proportion, so each still runs and decays."""
    wanted = [
        stage.steps or math.ceil(stage.epochs * num_records / min(stage.batch_size, num_records))
        for stage in train.stages
    ]
    for position in exact:
        wanted[position] = 1
    if train.steps is None or sum(wanted) <= train.steps:
        return wanted
    lengths = [int(index < train.steps) for index in range(len(wanted))]
    for _ in range(train.steps - sum(lengths)):
        behind = min(range(len(wanted)), key=lambda index: lengths[index] / wanted[index])
        lengths[behind] += 1
    return lengths


def _rate(stage: Stage, index: int, length: int) -> float:
    warmup = int(stage.warmup * length)
    if index < warmup:
        return (index + 1) / (warmup + 1)
    left = (length - index) / (length - warmup)
    return {"linear": left, "cosine": math.sin(left * math.pi / 2) ** 2, "none": 1.0}[stage.decay]


def steps(
    train: Train, num_records: int, order: Iterator[int], num_validation: int = 0, exact: Collection[int] = ()
) -> Iterator[Step]:
    """Yields the run's steps. Batches are consecutive runs of one endless `order`, so no row is dropped."""
    number = 0
    for position, length in enumerate(stage_lengths(train, num_records, exact)):
        stage = train.stages[position]
        size = num_records if position in exact else min(stage.batch_size, num_records)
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
                is_exact=position in exact,
            )


def every_row_in_turn(num_rows: int, *key: int) -> Iterator[int]:
    for epoch in count():
        yield from np.random.default_rng([*key, epoch]).permutation(num_rows).tolist()


def row_order(source_of_row: np.ndarray, sources: Sequence[Source], seed: int) -> Iterator[int]:
    """Yields rows without end. With shares, each is the next of the source furthest behind its share.

    So any stretch holds the mixture, a small source repeats, and a large one skips no row for good.
    """
    if sources[0].share is None:
        yield from every_row_in_turn(len(source_of_row), seed)
    present = np.unique(source_of_row).tolist()
    rows = [np.flatnonzero(source_of_row == number) for number in present]
    orders = [
        every_row_in_turn(len(source_rows), seed, number + 1)
        for number, source_rows in zip(present, rows, strict=True)
    ]
    shares = np.array([sources[number].share for number in present])
    drawn = np.zeros(len(present))
    while True:
        behind = int(np.argmin((drawn + 0.5) / shares))
        drawn[behind] += 1
        yield int(rows[behind][next(orders[behind])])


def with_replay(new: Iterator[int], old: Iterator[int], share: float) -> Iterator[int]:
    """Yields rows, of which that share in any stretch comes from `old`."""
    for draw in count():
        is_replayed = int((draw + 1) * share) > int(draw * share)
        yield next(old if is_replayed else new)
