import json
import os
import shutil

import pytest

from commands import branchwise
from toy_task import QUESTIONS, write_toy_recipe


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["serve", "--help"], 0), (["run", "recipe.yaml", "train.stpes=1"], 2)],
)
def test_help_and_a_bad_recipe_import_nothing_heavy(tmp_path, backbone, arguments, status):
    write_toy_recipe(tmp_path, backbone)
    done = branchwise(
        *arguments, status=status, cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "ray", "mlflow", "transformers", "pyarrow"}


def test_show_prints_records_and_nothing_else(tmp_path, backbone):
    done = branchwise("ingest", write_toy_recipe(tmp_path, backbone), "--show", 3)
    assert [list(json.loads(line)["questions"]) for line in done.stdout.splitlines()] == [list(QUESTIONS)] * 3


def test_a_workers_error_reaches_the_terminal_as_one_line(tmp_path, backbone):
    recipe = write_toy_recipe(tmp_path, backbone, rows=3)
    with (tmp_path / "boxes.csv").open("a") as file:
        file.write('"a box,red,small,true\n')
    done = branchwise("ingest", recipe, status=2)
    assert done.stdout == ""
    *progress, error = done.stderr.splitlines()
    assert progress == ["Ingesting boxes.csv"]
    assert error.startswith("Error: boxes.csv, line 5: a quoted field is broken")


def test_the_registry_commands(trained, tmp_path):
    first = branchwise("models", "promote", trained["model"], "--alias", "reviewed")
    assert "champion" not in first.stdout.split()
    shown = json.loads(branchwise("models", "show", "models:/boxes@reviewed", "--json").stdout)
    assert (shown["model"], shown["metrics"]["test.accuracy"]) == (trained["model"], trained["accuracy"])
    # Other tests share the registry, so only this version's row is known.
    rows = [line.split() for line in branchwise("models", "list").stdout.splitlines()]
    (row,) = [cells for cells in rows if cells[:1] == [trained["model"]]]
    assert "reviewed" in " ".join(row)
    (policy := tmp_path / "policy.yaml").write_text("at_least: {questions: 9999}\nat_most: {ece: 0}")
    refusal = branchwise("models", "promote", trained["model"], "--policy", policy, status=1)
    assert "; the floor is 9999. Give --data, or train with a larger validation split." in refusal.stderr
    assert "the limit is 0. It reads high on under a few hundred questions" in refusal.stderr
    history = json.loads(branchwise("models", "history", "models:/boxes@reviewed", "--json").stdout)[
        "history"
    ]
    assert [move["action"] for move in history] == ["promote"]


def test_calibrate_evaluate_and_decide_on_a_folder(trained, tmp_path):
    folder = shutil.copytree(trained["checkpoint"], tmp_path / "checkpoint")
    record = {"state": "a small red square", "questions": {"round": QUESTIONS["round"] | {"label": True}}}
    (wrong := tmp_path / "wrong.jsonl").write_text(json.dumps(record | {"state": "is small red square"}))
    calibrated = json.loads(branchwise("calibrate", folder, wrong, "--json").stdout)
    after, before = (result["finer_temperatures"] for result in (calibrated, trained))
    assert all(after[f"question {name}"] == before[f"question {name}"] for name in ("colour", "size"))

    evaluated = json.loads(
        branchwise("evaluate", folder, trained["dataset"], "--json", "--report", tmp_path).stdout
    )
    assert evaluated["temperature"] == calibrated["temperature"]
    assert evaluated["tasks"]["boxes"]["accuracy"] == trained["accuracy"]
    assert json.loads((tmp_path / "metrics.json").read_text()) == evaluated

    answer = json.loads(branchwise("decide", folder, "-", input=json.dumps(record)).stdout)
    assert 0.3 < answer["answers"]["round"]["noul"] < 0.5  # one row cannot make it sure


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.yaml"], "Cannot read missing.yaml"),
        (["decide", "nowhere", "request.json"], "request.json: questions: Field required"),
        (["init", "request.json", "encoding=utf-16"], "give it as KEY=VALUE"),
        (["init", "missing.csv"], "there is no data file at"),
        (["score", "nowhere", "request.json", "--out", "s3://a:b@bucket"], "with a password"),
        (["submit", "missing.yaml", "--address", "127.0.0.1:9"], "address of Ray's dashboard"),
        (["serve", "nowhere", "--print-config"], "The cluster cannot read nowhere"),
        (["serve", "chat:.", "--print-config"], "The cluster cannot read chat:."),
        (["serve", "nowhere", "--detach"], "An embedded Ray ends"),
        (["serve", "nowhere", "--port", "0"], "is not a checkpoint"),
        (["evaluate", "base:no/where", "records.jsonl"], "records.jsonl, line 1: questions"),
    ],
)
def test_bad_input_is_one_clear_error(tmp_path, arguments, message):
    (tmp_path / "request.json").write_text('{"state": "a"}')
    (tmp_path / "records.jsonl").write_text('{"state": "a", "questions": {}}')
    assert message in branchwise(*arguments, status=2, cwd=tmp_path).stderr


def test_with_ray_address_set_the_command_uses_that_cluster(cluster, tmp_path, backbone):
    import ray

    jobs = len(ray._private.state.jobs())
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    done = branchwise("ingest", write_toy_recipe(tmp_path, backbone, rows=20), "--json", env=env)
    assert sum(json.loads(done.stdout)["counts"].values()) == 20
    assert len(ray._private.state.jobs()) == jobs + 1
