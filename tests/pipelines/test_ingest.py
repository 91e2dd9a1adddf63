import json

import pytest

from branchwise import InputError, runtime
from branchwise.datasets import SPLITS, read_records
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.recipe_file import load_recipe
from tiny import random_requests
from toy_task import write_toy_recipe

pytestmark = pytest.mark.usefixtures("cluster")


def states(dataset):
    return {split: [record.state for _, record in read_records(dataset, split)] for split in SPLITS}


def test_every_row_lands_in_one_of_four_splits_and_new_rows_move_none(tmp_path, backbone):
    dataset, manifest = ingest(load_recipe(write_toy_recipe(tmp_path, backbone, rows=300)), tmp_path / "out")
    before = states(dataset)
    assert manifest.counts == {split: len(rows) for split, rows in before.items()}
    assert sum(manifest.counts.values()) == 300
    assert all(15 <= manifest.counts[split] <= 50 for split in SPLITS[1:])
    assert sum(len(set(rows)) for rows in before.values()) == len(set().union(*before.values()))

    _, grown = ingest(load_recipe(write_toy_recipe(tmp_path, backbone, rows=400)), tmp_path / "out")
    assert grown.fingerprint != manifest.fingerprint
    assert {split: rows[: len(before[split])] for split, rows in states(dataset).items()} == before


def test_labelled_records_survive_with_their_option_order_and_shape(tmp_path, backbone):
    records = random_requests(0, count=30)
    for question in (question for record in records for question in record["questions"].values()):
        question["label"] = {"score": 0, "noul": False}.get(question["type"])
        if question["type"] == "choice":
            question["label"] = next(iter(question["criteria"]))
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = {"files": {"test": "all.jsonl"}}
    dataset, manifest = ingest(Recipe(name="r", backbone=str(backbone), data_root=tmp_path, sources=[source]))

    assert manifest.counts == {"train": 0, "validation": 0, "calibration": 0, "test": 30}
    pairs = zip(read_records(dataset, "test"), read_records(tmp_path / "all.jsonl", "test"), strict=True)
    for (_, stored), (_, original) in pairs:
        assert stored.model_dump_json(exclude={"task"}) == original.model_dump_json(exclude={"task"})


def test_an_over_long_row_stops_the_ingest_and_leaves_nothing(tmp_path, backbone):
    recipe = load_recipe(write_toy_recipe(tmp_path, backbone, rows=5))
    with (tmp_path / "boxes.csv").open("a") as file:
        file.write("red " * 40_000 + ",red,small,true\n")
    with pytest.raises(InputError) as raised:
        ingest(recipe, tmp_path / "out")
    assert "boxes.csv, line 7: the state has at least" in str(runtime.own_error(raised.value))
    assert {path.name for path in tmp_path.iterdir()} == {"boxes.csv", "recipe.yaml"}


def test_a_folder_of_other_files_is_never_overwritten(tmp_path, backbone):
    with pytest.raises(InputError, match="something other than a data set"):
        ingest(load_recipe(write_toy_recipe(tmp_path, backbone)), tmp_path)
