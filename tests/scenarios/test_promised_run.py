"""A recipe's promise, from the run that proves it to the endpoint that sees it broken."""

import csv

import pytest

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


def test_a_promise_is_proven_inherited_and_watched(cluster, backbone_of, tmp_path, capsys):
    with (tmp_path / "boxes.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "round"), *((state, "round" in state) for state in boxes(600))])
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
