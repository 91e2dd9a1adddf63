"""`branchwise retrain` of a model that was trained from a recipe."""

import csv
import json
import subprocess
import time

import pytest
import yaml

from branchwise import Decider, InputError
from branchwise.formats.decision_log import dump_line
from branchwise.lifecycle.policy import load_policy
from branchwise.loading.resolve import fetch_model
from branchwise.registry.aliases import Aliases
from branchwise.registry.versions import Registry
from branchwise.storage.home import exclusively
from branchwise_pipelines.optimize import search, trials
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.retrain import job
from branchwise_pipelines.retrain.folder import RetrainingFolder
from branchwise_pipelines.retrain.job import Given, retrain
from branchwise_pipelines.run import run_recipe
from calling import command, wait_for
from commands import COMMAND, branchwise
from logged import START, answered, decision, outcome, write_log
from tiny import numbers
from toy_task import QUESTIONS, boxes, write_pile, write_toy_recipe

BOXES = list(boxes(3000).items())


def train(name, folder, backbone, rows=400):
    recipe = write_pile(folder, backbone, BOXES[:rows], name=name, promote_to="champion", guard=[])
    return name, run_recipe(load_recipe(recipe)).dataset


def add_outcomes(log, name, rows):
    answer = answered(QUESTIONS["colour"], [0.7, 0.2, 0.1], "red")
    now = time.time() - START
    decisions = [decision(state, now, f"models:/{name}/1", colour=answer) for state, _ in rows]
    log.append("decisions", map(dump_line, decisions))
    labels = (outcome(each, label=label) for each, (_, label) in zip(decisions, rows, strict=True))
    log.append("outcomes", map(dump_line, labels))


def champion(name):
    return fetch_model(f"models:/{name}@champion")


def test_a_pass_learns_what_is_new_once_and_a_rollback_stays(cluster, backbone_of, tmp_path, capsys):
    name, _ = train("retrained", tmp_path, backbone_of("bert"))
    with pytest.raises(InputError, match="No decision log of retrained is known"):
        retrain(name, Given())
    log = write_log(tmp_path / "log", [])
    add_outcomes(log, name, BOXES[400:450])
    result = retrain(name, Given(str(log.root)))
    assert (result.outcome, result.model, result.new) == ("too little", f"models:/{name}/1", 50)

    add_outcomes(log, name, BOXES[450:800])
    with RetrainingFolder(name).locked():
        assert json.loads(branchwise("retrain", name, "--json").stdout)["outcome"] == "busy"
    result = retrain(name, Given())
    assert (result.outcome, result.new, result.model) == ("promoted", 400, champion(name).uri)
    assert champion(name).manifest.lineage.read.log == str(log.root)
    assert retrain(name, Given()).outcome == "too little"

    capsys.readouterr()
    command(capsys, "models", "rollback", name)
    assert retrain(name, Given()).outcome == "too little"
    add_outcomes(log, name, BOXES[800:1000])
    assert retrain(name, Given()).outcome == "held"
    assert champion(name).uri == f"models:/{name}/1"


def test_a_pass_says_nothing_of_another_model_in_its_log(cluster, backbone_of, tmp_path, caplog):
    name, _ = train("sharing", tmp_path, backbone_of("bert"))
    menu = {"type": "choice", "instructions": "Which team?", "criteria": {"sales": None, "billing": None}}
    answer = answered(menu, [0.9, 0.1], "sales")
    others = [decision(f"ticket {n}", n, f"models:/{name}-too/1", team=answer) for n in range(10)]
    off_menu = [outcome(other, "team", label="legal") for other in others[:5]]
    log = write_log(tmp_path / "log", others, [*off_menu, outcome(others[5], "topic", label="sales")])
    add_outcomes(log, name, BOXES[400:450])
    caplog.clear()
    assert retrain(name, Given(str(log.root))).new == 50
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_cross_validated_champion_is_succeeded_and_keeps_the_questions_without_news(
    cluster, backbone_of, tmp_path
):
    splits = {"validation": 0, "calibration": 0, "test": 0, "cross_validate": True}
    recipe = write_toy_recipe(tmp_path, backbone_of("bert"))
    keys = {"name": "folded", "splits": splits, "train": {"tune": "head"}, "promote_to": "champion"}
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | keys))
    assert run_recipe(load_recipe(recipe)).cross_validated
    log = write_log(tmp_path / "log", [])
    add_outcomes(log, "folded", BOXES[1000:1500])
    result = retrain("folded", Given(str(log.root), [str(tmp_path / "none-yet-*.xlsx")]))
    assert result.outcome == "promoted", result.failed_rules
    request = {"state": "a large red box round", "x_ask": ["size", "round"]}
    before, after = (Decider.load(f"models:/folded/{n}").decide(request)["answers"] for n in (1, 2))
    for name in before:
        assert numbers(after[name]) == pytest.approx(numbers(before[name]), abs=1e-3)


def test_sheets_teach_and_the_policy_is_remembered(cluster, backbone_of, tmp_path, capsys):
    name, _ = train("reviewed", tmp_path, backbone_of("bert"))
    with (tmp_path / "new.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([state] for state, _ in BOXES[400:700])])
    capsys.readouterr()
    sheet = tmp_path / "sheet.csv"
    command(
        capsys,
        "review",
        champion(name).uri,
        tmp_path / "new.csv",
        "--rows",
        150,
        "--random",
        0.9,
        "--out",
        sheet,
    )
    rows = list(csv.DictReader(sheet.open(encoding="utf-8-sig")))
    for row in rows[::2]:  # the model is too sure of these rows to pick any
        row["review key"] = row["review key"].replace("random", "teach")
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(
            row | {"colour": next(filter(None, map(dict(BOXES).get, row.values())))} for row in rows
        )
    policy = tmp_path / "policy.yaml"
    policy.write_text("at_most: {ece: 0}")
    assert load_policy(policy).at_most.ece == 0
    result = retrain(name, Given(sheets=[str(sheet)], policy=policy))
    assert (result.outcome, result.new) == ("refused", len(rows))
    assert fetch_model(result.model).trained_states() - champion(name).trained_states()
    assert retrain(name, Given()).outcome == "too little"
    log = write_log(tmp_path / "log", [])
    add_outcomes(log, name, BOXES[700:900])
    result = retrain(name, Given(str(log.root)))
    assert (result.outcome, result.new) == ("refused", 200)


def test_a_pass_that_dies_after_the_alias_moved_ends_as_promoted(cluster, backbone_of, tmp_path, monkeypatch):
    name, _ = train("interrupted", tmp_path, backbone_of("bert"))
    log = write_log(tmp_path / "log", [])
    add_outcomes(log, name, BOXES[400:800])
    carry_out = job._carry_out

    def die(*arguments):
        carry_out(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "_carry_out", die)
        retrain(name, Given(str(log.root)))
    result = retrain(name, Given())
    assert (result.outcome, result.model) == ("promoted", f"models:/{name}/2")
    assert [move.version for move in Aliases(Registry(), name).history()] == [1, 2]


@pytest.mark.slow
def test_a_pass_that_is_killed_at_its_promotion_resumes(cluster, home, backbone_of, tmp_path):
    name, _ = train("killed", tmp_path, backbone_of("bert"))
    log = write_log(tmp_path / "log", [])
    add_outcomes(log, name, BOXES[400:800])
    with (
        exclusively(home / "aliases.lock"),
        subprocess.Popen([*COMMAND, "retrain", name, "--decisions", str(log.root)]) as process,
    ):
        wait_for(lambda: (home / "reports" / f"{name}-2.html").exists() or process.poll())
        time.sleep(1)
        process.kill()
    assert champion(name).uri == f"models:/{name}/1"
    result = json.loads(branchwise("retrain", name, "--json").stdout)
    assert (result["outcome"], result["model"]) == ("promoted", f"models:/{name}/2")


@pytest.mark.slow
def test_an_optimised_champions_successor_is_as_fast(cluster, backbone_of, tmp_path, capsys, monkeypatch):
    # By this clock the words cost nothing.
    monkeypatch.setattr(trials, "records_a_second", lambda engine, records: 1)
    for module in (trials, search):
        monkeypatch.setattr(module, "time_words", lambda model, roles: 1e-3 * bool(model.words))
    name, dataset = train("quick", tmp_path, backbone_of("bert"), 2000)
    capsys.readouterr()
    faster = command(capsys, "models", "optimize", champion(name).uri, dataset)
    command(capsys, "models", "promote", faster["model"])
    assert champion(name).manifest.words
    log = write_log(tmp_path / "log", [])
    add_outcomes(log, name, BOXES[2000:2900])
    assert retrain(name, Given(str(log.root))).outcome == "promoted"
    assert champion(name).manifest.words
    requests = [{"state": state, "questions": {"colour": QUESTIONS["colour"]}} for state, _ in BOXES[-50:]]
    answers = [
        each["answers"]["colour"]["choice"] for each in Decider.load(champion(name).uri).decide_many(requests)
    ]
    assert answers == [colour for _, colour in BOXES[-50:]]
