"""What a run keeps and says: best weights, lineage, replay, and the faults that it names."""

import json
import logging
import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from answers import evaluated
from branchwise import BranchwiseError, InputError
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.dataset import Dataset, read_records
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.records import Record
from branchwise.decision.questions import KnownQuestions
from branchwise.formats.manifest import Manifest
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.run import run_recipe, train_recipe
from branchwise_pipelines.train.data.records import TrainingRecords
from branchwise_pipelines.train.driver.setup import check_unchanged, set_up
from branchwise_pipelines.train.run_folder import RUN_FORMAT, RunFolder, Setup
from branchwise_pipelines.train.worker.validation import Validation
from every_stage import curve
from tiny import random_model, text
from toy_task import QUESTIONS, write_toy_recipe


def make_recipe(records, folder, **keys):
    (folder / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    return Recipe(name="own", data_root=folder, sources=[{"files": "records.jsonl"}], **keys)


def coin_flips(count):
    rng = random.Random(0)
    return [
        {
            "state": f"{text(rng, 9)} {number}",
            "questions": {"coin": QUESTIONS["round"] | {"label": rng.random() < 0.5}},
        }
        for number in range(count)
    ]


@pytest.mark.slow
def test_an_overfitting_run_stops_early_keeps_its_best_and_is_called_out(
    cluster, backbone, tmp_path, mlflow, caplog
):
    caplog.set_level(logging.INFO)
    train = {
        "tune": "full",
        "lr": 3e-3,
        "epochs": 200,
        "warmup": 0,
        "validate_every": 4,
        "patience": 3,
        "zero": 3,
    }
    recipe = make_recipe(
        coin_flips(120), tmp_path, backbone=str(backbone), splits={"validation": 0.4}, train=train
    )
    result = train_recipe(recipe).dump()
    losses = curve(mlflow, result, "validation.loss")
    assert result["kept_step"] == min(losses, key=losses.get) == result["steps"] - 12

    checkpoint = Path(result["checkpoint"])
    assert (Manifest.read(checkpoint).weights, Manifest.read(checkpoint).lineage.steps) == (
        "full",
        result["kept_step"],
    )
    reloaded = evaluated(str(checkpoint), Path(result["dataset"]) / "validation")
    assert reloaded["nll"] == pytest.approx(min(losses.values()), abs=1e-5)
    assert "ignore the state. It answers 'coin' in own" in caplog.text
    assert "A worker needs about" in caplog.text

    next(checkpoint.glob("backbone/*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        evaluated(str(checkpoint), Path(result["dataset"]))


def test_a_model_that_reads_the_state_is_not_called_out(trained):
    assert RunFolder.find(trained["run_id"]).progress().finished[-1].ignoring_the_state == []


@pytest.mark.slow
def test_a_head_stage_reads_each_record_once(cluster, backbone, tmp_path, mlflow):
    stages = "train.stages=[{tune: head, epochs: 3, batch_size: 30, keep: last}]"
    result = train_recipe(load_recipe(write_toy_recipe(tmp_path, backbone), [stages])).dump()
    tokens = list(curve(mlflow, result, "train.tokens").values())
    assert all(tokens[: len(tokens) // 3]) and not any(tokens[len(tokens) // 3 + 1 :])
    assert Manifest.read(Path(result["checkpoint"])).weights == "none"
    reloaded = evaluated(result["checkpoint"], Path(result["dataset"]) / "validation")
    assert reloaded["nll"] == pytest.approx(result["validation_loss"], abs=1e-5)
    assert reloaded["accuracy"] > reloaded["majority"]


def test_a_run_goes_on_from_a_registered_version_and_replays_its_data(trained, tmp_path, mlflow, caplog):
    old = [
        record.model_dump(include={"state", "questions"})
        for _, record in read_records(Path(trained["dataset"]), "train")
    ]
    train = {"steps": 4, "batch_size": 8, "lr": 1e-6, "workers": 1}
    recipe = make_recipe(
        coin_flips(100)[20:], tmp_path, start_from=trained["model"], replay=0.25, train=train
    )
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, coin_flips(20) + old[:40])))
    recipe.sources[0].files["test"] = ["test.jsonl"]
    result = run_recipe(recipe).dump()
    assert result["questions"] == 20
    assert "were trained on already, and are left out" in caplog.text

    folder, parent = Path(result["checkpoint"]), Path(trained["checkpoint"])
    lineage = Manifest.read(folder).lineage
    assert (lineage.parent, lineage.earlier_datasets) == (
        trained["model"],
        [Manifest.read(parent).lineage.dataset],
    )
    assert Checkpoint(folder).trained_states() > Checkpoint(parent).trained_states()
    assert evaluated(result["model"], Path(trained["dataset"]))["accuracy"] > 0.9
    assert run_recipe(recipe, result["run_id"]).dump()["model"] == result["model"]

    setup = RunFolder.find(result["run_id"]).setup()
    pool = TrainingRecords(
        recipe.model_copy(update={"train": Train(batch_size=8, epochs=20)}),
        setup.fetch_dataset(),
        setup.fetch_replayed(),
    )
    batches = [step.rows for step in pool.steps()]
    assert {sum("boxes.csv" in pool.place(row) for row in rows) for rows in batches} == {2}
    held_out = set(setup.fetch_dataset().table("test")["state_hash"].to_pylist())
    assert held_out & Checkpoint(parent).trained_states()
    assert not held_out.intersection(pool.state_hashes({row for rows in batches for row in rows}))


@pytest.mark.parametrize(
    "keys", [{"backbone": "other"}, {"readouts": {"choice": "leaf"}}, {"schema_first_from": 3}]
)
def test_a_recipe_cannot_change_the_layout_that_it_starts_from(trained, tmp_path, keys):
    with pytest.raises(InputError, match="was trained with"):
        describe_model(make_recipe([], tmp_path, start_from=trained["checkpoint"], **keys))


def test_old_data_that_is_elsewhere_is_asked_for(trained, tmp_path):
    start = shutil.copytree(trained["checkpoint"], tmp_path / "start")
    manifest = Manifest.read(start)
    manifest.lineage.dataset = "0123"
    manifest.write(start)
    recipe, dataset = (
        make_recipe(coin_flips(8), tmp_path, start_from=str(start), replay=0.5),
        trained["dataset"],
    )
    with pytest.raises(InputError, match=r"data set 0123, which is not here.*replay_from"):
        set_up(recipe)
    assert set_up(recipe.model_copy(update={"replay_from": [dataset]}))[0].replayed == [dataset]


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_and_names_its_record(cluster, backbone, tmp_path, caplog):
    records = coin_flips(8)
    records[4]["weight"] = 1e60
    no_splits = dict.fromkeys(("validation", "calibration", "test"), 0)
    with pytest.raises(BranchwiseError, match=r"not finite at step 1\..*:\n  records.jsonl, line 5$"):
        train_recipe(make_recipe(records, tmp_path, backbone=str(backbone), splits=no_splits))
    assert "Restarting" not in caplog.text


def test_run_refuses_a_log_with_no_labels_to_calibrate_on(cluster, backbone, tmp_path):
    logged = {"coin": QUESTIONS["round"] | {"feedback": {"action": True, "outcome": False}}}
    recipe = make_recipe(
        [record | {"questions": logged} for record in coin_flips(60)], tmp_path, backbone=str(backbone)
    )
    with pytest.raises(InputError, match="calibration records have only feedback"):
        run_recipe(recipe)
    assert ingest(recipe)[1].labels["own"]["coin"]["train"].keys() == {"(action was wrong)"}


@pytest.mark.parametrize(("key", "value"), [("objective", "feedback"), ("td_lambda", 0.5)])
def test_a_stage_that_the_data_cannot_serve_is_refused_whatever_its_states_say(
    cluster, backbone, tmp_path, key, value
):
    records = [
        record | {"state": {"feedback": {"text": record["state"]}, "conversation": True}}
        for record in coin_flips(30)
    ]
    recipe = make_recipe(records, tmp_path, backbone=str(backbone), train={key: value})
    with pytest.raises(InputError, match=f"`{key}.*needs"):
        TrainingRecords(recipe, Dataset(ingest(recipe)[0]), []).check_serves_every_stage()


@pytest.mark.slow
def test_stages_that_ruin_a_model_or_do_nothing_are_called_out(trained, backbone, tmp_path, caplog):
    (tmp_path / "flat.py").write_text("def reward(*_): return 1")
    stages = f"[{{steps: 3, lr: 1}}, {{steps: 1, objective: reward, reward: '{tmp_path}/flat.py:reward'}}]"
    few = ["train.validation_records=10", "train.workers=1", f"train.stages={stages}"]
    train_recipe(load_recipe(write_toy_recipe(tmp_path, backbone), [f"start_from={trained['model']}", *few]))
    assert "train.stages.0 made the validation loss worse" in caplog.text
    assert "train.stages.1 learned nothing" in caplog.text
    assert "seems to ignore the state" in caplog.text


def test_a_run_that_adds_an_option_inherits_the_costs(trained, backbone, tmp_path):
    parent = Manifest.read(start := shutil.copytree(trained["checkpoint"], tmp_path / "parent"))
    parent.policies = [ActionPolicy(name="colour", question=QUESTIONS["colour"], costs={"error": 5})]
    parent.write(start)
    overrides = [f"start_from={start}", "sources.0.questions.colour.criteria.black=null", "costs={}"]
    setup, _ = set_up(load_recipe(write_toy_recipe(tmp_path, backbone), overrides))
    colour = KnownQuestions(setup.manifest).listing()["colour"]
    assert "black" in colour["criteria"] and colour["costs"] == {"error": 5}


@pytest.mark.parametrize(
    ("labels", "called_out"),
    [([True], []), ([True] + [False] * 9, []), ([True, False], ["'coin' in default"])],
)
def test_ignoring_the_state_is_judged_only_where_no_answer_is_nearly_universal(backbone, labels, called_out):
    records = [Record.model_validate(record) for record in coin_flips(30)]
    for number, record in enumerate(records):
        record.questions["coin"].label = labels[number % len(labels)]
    renderer = random_model(backbone).renderer
    validation = Validation(records, renderer, lambda examples: [torch.zeros(1, 2) for _ in examples])
    assert validation.ignoring_the_state() == called_out


@pytest.mark.parametrize(
    ("began", "now", "resumes"), [(4, None, True), (4, 4, True), (8, 8, True), (8, None, False)]
)
def test_a_run_of_version_1_keeps_the_draws_that_it_began_with(
    trained, backbone, tmp_path, began, now, resumes
):
    path = write_toy_recipe(tmp_path, backbone)
    stored = RunFolder.find(trained["run_id"]).setup().model_dump(mode="json", exclude={"began_in_version_1"})
    recipe = load_recipe(path, [f"train.noise_draws={began}"]).model_dump(mode="json")
    setup = RUN_FORMAT.parse(Setup, stored | {"format_version": 1, "recipe": recipe})
    with nullcontext() if resumes else pytest.raises(InputError, match="noise_draws was 8, not 4"):
        check_unchanged(load_recipe(path, [f"train.noise_draws={now}"] if now else []), setup)
