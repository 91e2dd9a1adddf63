"""A recipe's promise, from the run that proves it to the endpoint that sees it broken."""

import csv

import pytest

from branchwise.artifacts.dataset import Dataset
from branchwise.lifecycle.calibrate import calibrate
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe, train_recipe
from calling import REQUEST, alerts, call, command, endpoint, metric, wait_for
from toy_task import boxes

pytestmark = pytest.mark.slow

RECIPE = """
name: promising
baseline: null
guard: [script]
sources:
  - files: boxes.csv
    state: text
    questions: {round: {type: noul, instructions: is the shape round, label: round}}
splits: {validation: 0, calibration: 0, test: 0, cross_validate: true}
"""


def write_boxes(path, states):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "round"), *((state, "round" in state) for state in states)])


@pytest.mark.parametrize(
    ("overrides", "proving"),
    [
        ([], ["validation", "test"]),
        (["sources.0.files={train: boxes.csv, test: later.csv}"], ["validation"]),
        (["train.stages=[{tune: head}, {tune: head}]"], ["test"]),  # the second fit reads `validation`
    ],
)
def test_with_no_data_the_rows_that_chose_nothing_prove_it(
    cluster, backbone_of, tmp_path, monkeypatch, capsys, overrides, proving
):
    monkeypatch.chdir(tmp_path)
    states = list(boxes(350))
    write_boxes(tmp_path / "boxes.csv", states[:300])
    write_boxes(tmp_path / "later.csv", states[300:])
    (path := tmp_path / "recipe.yaml").write_text(RECIPE)
    splits = "splits={validation: 0.2, test: 0.15, cross_validate: true}"
    keys = ["name=held-out", f"backbone={backbone_of('bert')}", splits, *overrides]
    run = run_recipe(load_recipe(path, keys))
    counts = Dataset.at(run.dataset).manifest().counts
    capsys.readouterr()
    promised = command(capsys, "thresholds", run.model, "--error-rate", 0.2)["model"]
    for model in (promised, calibrate(promised, run.dataset).model)[: 1 if counts["calibration"] else 2]:
        ((_, promise),) = fetch_model(model).manifest.promises
        assert (promise.status, promise.cases) == ("proven", sum(map(counts.get, proving)))


def test_a_promise_is_proven_inherited_and_watched(cluster, backbone_of, tmp_path, capsys):
    write_boxes(tmp_path / "boxes.csv", boxes(600))
    (path := tmp_path / "recipe.yaml").write_text(RECIPE)
    promises = "promises={error_rate: 0.1, min_recall: {round: {true: 0.8}}}"
    first = run_recipe(load_recipe(path, [f"backbone={backbone_of('bert')}", promises]))
    (_, recall), (_, error) = fetch_model(first.model).manifest.promises
    assert (recall.status, error.status) == ("proven", "proven") and 120 < error.cases < 180
    capsys.readouterr()
    again = command(capsys, "thresholds", first.model, "--error-rate", 0.1, "--dry-run")["promises"]
    assert [(each["status"], each["cases"]) for each in again] == [
        ("proven", recall.cases),
        ("proven", error.cases),
    ]

    successor = load_recipe(path, [f"start_from={first.model}", "splits={validation: 0, test: 0.05}"])
    trained = train_recipe(successor)
    inherited = fetch_model(trained.checkpoint).manifest.promises
    assert [(each.rate, each.threshold) for _, each in inherited] == [(0.8, None), (0.1, None)]
    second = fetch_model(run_recipe(successor, resume=trained.run_id).model)
    assert [each.status for _, each in second.manifest.promises] == ["proven", "proven"]

    with endpoint(tmp_path, first.model, "--decisions", tmp_path / "log") as (url, _):
        replies = [call(url, REQUEST | {"state": state}) for state in boxes(40, seed=1)]
        outcomes = [
            {"request_id": headers["x-typesafe-request-id"], "question": "round", "was_right": row % 2 == 0}
            for row, (_, _, headers) in enumerate(replies)
        ]
        assert "promise_broken" not in alerts(url)
        assert call(url, {"outcomes": outcomes}, "/v1/outcomes")[0] == 200
        wait_for(lambda: "promise_broken" in alerts(url), 60)
        assert metric(url, "alert", reason="promise_broken") == 1
    capsys.readouterr()
    assert command(capsys, "feedback", "report", tmp_path / "log")["promises"][1]["status"] == "broken"
