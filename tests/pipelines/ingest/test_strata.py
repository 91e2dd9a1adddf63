import json
import random
from collections import Counter

import pyarrow
import pytest

from branchwise.artifacts.dataset import Dataset
from branchwise.formats.dataset import SPLITS
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.ingest.strata import deal
from branchwise_pipelines.recipe.load import load_recipe
from toy_task import write_toy_recipe

SHARES = {"train": 0.6, "validation": 0.1, "calibration": 0.1, "test": 0.2}


def dealt(rows):
    shares = json.dumps([SHARES[split] for split in SPLITS])
    entries = [
        {
            "unit": unit,
            "shares": shares,
            "labels": json.dumps([["task", *pair] for pair in enumerate(labels)]),
        }
        for unit, labels in rows
    ]
    table = deal(pyarrow.Table.from_pylist(entries[::2]), pyarrow.Table.from_pylist(entries[1::2]))
    return {row["unit"]: SPLITS[row["split"]] for row in table.to_pylist()}


@pytest.mark.parametrize("seed", range(20))
def test_every_answer_is_in_training_whatever_the_rows_order(seed):
    rng = random.Random(seed)
    rows = [
        (rng.randrange(150), [str(int(rng.expovariate(0.2))) for _ in range(1 + seed % 3)])
        for _ in range(rng.randint(1, 200))
    ]
    splits = dealt(rows)
    answers = {pair for _, labels in rows for pair in enumerate(labels)}
    assert {pair for unit, labels in rows if splits[unit] == "train" for pair in enumerate(labels)} == answers
    assert dealt(rng.sample(rows, len(rows))) == splits


def test_each_answer_is_divided_in_the_shares_even_after_many_that_occur_once():
    sizes = {**{f"once {number}": 1 for number in range(50)}, "few": 10, "some": 40, "many": 400}
    rows = list(enumerate([label] for label, size in sizes.items() for _ in range(size)))
    splits = dealt(rows)
    counts = Counter((label, splits[unit]) for unit, (label,) in rows)
    for label in ("few", "some", "many"):
        for split, share in SHARES.items():
            assert abs(counts[label, split] - share * sizes[label]) <= 1


def test_ingest_stratifies_only_what_has_no_file_of_its_own(cluster, backbone, tmp_path):
    path = write_toy_recipe(tmp_path, backbone, rows=200)
    (tmp_path / "test.csv").write_text("text,colour,size,round\nthe last box,red,small,True\n")
    overrides = [
        "sources.0.files={train: boxes.csv, test: test.csv}",
        "splits={validation: 0.25, stratify: true}",
    ]
    location, manifest = ingest(load_recipe(path, overrides))
    states = {split: {record.state for _, record in Dataset(location).records(split)} for split in SPLITS}
    total = len(set().union(*states.values())) - 1
    assert states["test"] == {"the last box"} and not manifest.total("overlapping")
    assert abs(len(states["validation"]) - 0.25 * total) <= 1.5
    assert abs(len(states["calibration"]) - 0.1 * total) <= 1.5
