"""A small input is ingested in the driver, to the same data set as on Ray Data."""

import gzip

import pytest

from branchwise.artifacts.dataset import Dataset
from branchwise.formats.dataset import OVERLAPS, REJECTS, SPLITS
from branchwise_pipelines.cluster import small_data
from branchwise_pipelines.ingest import job
from branchwise_pipelines.ingest.sources import list_inputs
from shown import make_recipe, table

QUESTIONS = {"kind": {"type": "choice", "instructions": "Which?", "label": "kind"}}
SOURCE = {"files": {"train": "train.csv", "test": "test.csv"}, "state": "text", "questions": QUESTIONS}


def write_rows(numbers, *more):
    return table([["text", "kind"], *([f"box {number}", "abc"[number % 3]] for number in numbers), *more])


def test_it_is_the_same_data_set(cluster, tmp_path, backbone, monkeypatch):
    files = {
        "train.csv": write_rows(range(300), ["a", "row", "too long"]),
        "test.csv": write_rows(range(290, 320)),
    }
    recipe = make_recipe(tmp_path, files, SOURCE, backbone=str(backbone), splits={"stratify": True})
    monkeypatch.setattr(job, "CHUNK_ROWS", 64)
    with monkeypatch.context() as patch:
        patch.delattr(job, "read_chunks")
        here, manifest = job.ingest(recipe, tmp_path / "here")
    monkeypatch.setattr(small_data, "MAX_BYTES", 0)
    there, expected = job.ingest(recipe, tmp_path / "there")

    assert manifest == expected
    assert (manifest.total("rejected"), manifest.total("overlapping")) == (1, 10)
    for split in SPLITS:
        assert Dataset(here).table(split) == Dataset(there).table(split)
    for name in (REJECTS, OVERLAPS):
        assert (here / name).read_bytes() == (there / name).read_bytes()


@pytest.mark.parametrize(("limit", "is_small"), [(10**6, True), (10_000, False)])
def test_a_compressed_file_is_as_large_as_its_rows(tmp_path, monkeypatch, limit, is_small):
    files = {"rows.csv.gz": gzip.compress(b"text,kind\n" + b"box,a\n" * 2000)}
    inputs = list_inputs(make_recipe(tmp_path, files, SOURCE | {"files": "rows.csv.gz"}))
    monkeypatch.setattr(small_data, "MAX_BYTES", limit)
    assert bool(small_data.read_if_small(inputs, [0], 100)) == is_small
