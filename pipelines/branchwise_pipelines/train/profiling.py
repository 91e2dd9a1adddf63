"""The guard's profile of a new checkpoint: its own states, and all that its parent's had."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from branchwise.contract.records import Record
from branchwise.datasets import Split, read_manifest, read_split
from branchwise.guard import Guard
from branchwise.locate import locate
from branchwise.model.manifest import Manifest
from branchwise_pipelines.train.run_folder import Setup

MOST_TRAINED, MOST_HELD_OUT = 200_000, 20_000


def _sample(dataset: Path, split: Split, most: int) -> Iterator[Record]:
    if read_manifest(dataset).counts[split]:
        texts = read_split(dataset / split)["record"]
        for row in np.random.default_rng(0).permutation(len(texts))[:most].tolist():
            yield Record.model_validate_json(texts[row].as_py())


def write_profile(setup: Setup, checkpoint: Path) -> None:
    guard = Guard.fit(
        _sample(setup.records, "train", MOST_TRAINED),
        list(_sample(setup.records, "calibration", MOST_HELD_OUT)),
        locate(setup.parent).guard if setup.parent else None,
    )
    guard.save_ngrams(checkpoint)
    Manifest.read(checkpoint).model_copy(update={"profile": guard.profile}).write(checkpoint)
