"""Every DATA argument reads what a recipe reads, by the recipe that the model keeps."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path

import click
import openpyxl
import pyarrow.parquet
import pytest

from branchwise import Decider, InputError
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.dataset import Dataset, read_records
from branchwise.formats.manifest import Manifest
from branchwise.registry.transfer import export_version, import_version
from branchwise.registry.versions import Registry
from branchwise_pipelines.ingest.labelled import labelled_data
from branchwise_pipelines.recipe.stored import read_trained_recipe
from calling import command
from toy_task import QUESTIONS, write_toy_recipe

ROWS = [
    {"text": f"box of the box of a {size} red round", "colour": "red", "size": size, "round": True}
    for size in ("small", "large")
]


def write(path, rows=ROWS):
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        csv.writer(text := io.StringIO(), delimiter=";").writerows(cells)
        path.write_text(text.getvalue(), "utf-16")
    else:
        content = (json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet", "a.json", "a.jsonl", "a.jsonl.gz"])
def test_rows_in_any_format_become_the_models_questions(trained, tmp_path, name):
    for data in (write(tmp_path / name), tmp_path, tmp_path / "a.*"):
        records = labelled_data(trained["checkpoint"], str(data)).records
        assert [[q.label for q in r.questions.values()] for _, r in records] == [
            ["red", 0, True],
            ["red", 2, True],
        ]
        assert records[0][1].questions["colour"].outcomes == list(QUESTIONS["colour"]["criteria"])


def test_labelled_records_come_in_any_format_too(trained, tmp_path):
    records = [record for _, record in read_records(Path(trained["dataset"]), "test")]
    for name in ("a.json", "a.jsonl.gz"):
        path = write(tmp_path / name, [json.loads(record.as_json()) for record in records])
        assert [record for _, record in labelled_data(trained["checkpoint"], str(path)).records] == records


def test_the_filters_and_layout_of_the_training_files_apply_where_they_fit(trained, tmp_path, caplog):
    folder = shutil.copytree(trained["checkpoint"], tmp_path / "model")
    recipe = read_trained_recipe(Checkpoint(folder)).model_dump()
    recipe["sources"][0] |= {"columns": [*ROWS[0], "kept"], "where": {"kept": "yes"}}
    (folder / "recipe.json").write_text(json.dumps(recipe))
    (tmp_path / "bare.csv").write_text("a box,red,small,no,yes\nthe box,red,small,no,no\n")
    assert len(labelled_data(str(folder), str(tmp_path / "bare.csv")).records) == 1
    assert len(labelled_data(str(folder), str(write(tmp_path / "a.csv"))).records) == 2
    assert "not filtered by it" in caplog.text


def test_each_command_takes_a_workbook(trained, tmp_path, capsys):
    renamed = [{"body": row["text"]} | row | {"text": ""} for row in ROWS]
    folder, data = (
        shutil.copytree(trained["checkpoint"], tmp_path / "model"),
        write(tmp_path / "a.xlsx", renamed),
    )
    assert command(capsys, "evaluate", folder, data, "state=body", "--letter-questions=0")["questions"] == 6
    assert command(capsys, "calibrate", folder, data, "state=body")["questions"] == 6
    assert command(capsys, "check", folder, data, "state=body")["checks"]["option_order"]["questions"] == 2
    with pytest.raises(InputError, match="column 'text' is empty"):
        command(capsys, "models", "promote", trained["model"], "--data", data, "--dry-run")


def test_thresholds_take_the_training_file_or_no_data_and_an_error_rate(
    trained, backbone, tmp_path, capsys, monkeypatch
):
    export_version(Registry(), trained["model"], tmp_path / "export", with_records=True)
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "home"))
    model = import_version(Registry(), tmp_path / "export").uri
    counts = Dataset.at(trained["dataset"]).manifest().counts
    (costs := tmp_path / "costs.yaml").write_text("costs: {colour: {error: 5, review: 1}}")
    write_toy_recipe(tmp_path, backbone)

    own_file = command(capsys, "thresholds", model, tmp_path / "boxes.csv", costs, "--dry-run")["costs"][0]
    assert own_file["questions"] >= counts["test"] + counts["validation"] + counts["calibration"]
    assert own_file["questions"] < 200
    assert (
        command(capsys, "thresholds", model, costs, "--dry-run")["costs"][0]["questions"]
        == counts["validation"]
    )
    result = command(capsys, "thresholds", model, costs, "--error-rate", 0.1)
    assert [cut["question"] for cut in result["thresholds"]] == ["size", "round"]
    listed = command(capsys, "models", "show", result["model"])["questions"]
    assert listed == Decider.load(result["model"]).questions
    assert listed["size"]["costs"] == {"error": 1, "review": 1 - result["thresholds"][0]["threshold"]}
    assert {promise["status"] for promise in result["promises"]} <= {"estimated", "unmet"}
    with pytest.raises(click.UsageError, match=r"Give COSTS\.yaml or --error-rate"):
        command(capsys, "thresholds", model, tmp_path / "boxes.csv")


def test_a_run_lists_its_questions_its_count_and_its_verdict(trained, toy_run, capsys):
    assert [own.id for own in Manifest.read(Path(trained["checkpoint"])).spec.questions] == list(QUESTIONS)
    version = next(
        own for own in command(capsys, "models", "list")["models"] if own["model"] == trained["model"]
    )
    assert version["metrics"]["test.questions"] == trained["questions"]
    assert version["gate"] == Registry().resolve(trained["model"]).gate
    assert toy_run.version.gate == ("refused" if trained["failed_rules"] else "passed")
