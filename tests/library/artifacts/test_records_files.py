"""Files of labelled records, wherever users keep them."""

import json
import shutil

import pytest

from branchwise.artifacts.dataset import read_records
from toy_task import QUESTIONS

LINE = json.dumps({"state": "held out", "questions": {"round": QUESTIONS["round"] | {"label": True}}})


@pytest.mark.parametrize("given", ["held.jsonl", "."])
def test_a_users_own_dataset_json_does_not_hide_the_records_beside_it(tmp_path, given):
    (tmp_path / "dataset.json").write_text('{"about": "my tickets"}')
    (tmp_path / "held.jsonl").write_text(LINE)
    assert [record.state for _, record in read_records(tmp_path / given, "test")] == ["held out"]


def test_a_file_inside_an_ingested_data_set_is_read_as_itself(trained, tmp_path):
    dataset = shutil.copytree(trained["dataset"], tmp_path / "copy")
    (dataset / "held.jsonl").write_text(LINE)
    assert [record.state for _, record in read_records(dataset / "held.jsonl", "test")] == ["held out"]
    assert len(list(read_records(dataset, "test"))) > 1
