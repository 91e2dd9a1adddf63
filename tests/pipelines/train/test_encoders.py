"""Encoders on Ray Train and DeepSpeed, from a recipe to a registered version."""

import json
import re
from pathlib import Path

import pytest

from branchwise import Decider
from branchwise.artifacts.dataset import Dataset
from branchwise.errors import InputError
from branchwise.formats.manifest import Manifest
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe, train_recipe
from branchwise_pipelines.train.data.records import TrainingRecords
from tiny import numbers, render, save_pair_scorer
from toy_task import QUESTIONS, write_toy_recipe

REQUEST = {"state": "the large green round", "questions": QUESTIONS}
FIT = ["train.stages=[{steps: 5}]", "splits={cross_validate: true, test: 0.3, stratify: true}"]


def toy(folder, backbone, *overrides):
    return load_recipe(write_toy_recipe(folder, backbone), overrides)


def get_answers(checkpoint):
    return Decider.load(checkpoint).decide(REQUEST)["answers"]


def is_right(answers):
    return (
        answers["colour"]["choice"] == "green"
        and answers["size"]["score"] > 1.5
        and answers["round"]["noul"] > 0.5
    )


@pytest.fixture(scope="module")
def fitted(cluster, backbone_of, tmp_path_factory):
    encoder = backbone_of("bert")
    overrides = ["name=fitted", f"baseline={encoder}", "guard=length", *FIT]
    return run_recipe(toy(tmp_path_factory.mktemp("fitted"), encoder, *overrides))


def test_a_head_is_fitted_in_one_step_and_calibrated_with_no_split_for_it(fitted):
    manifest = Manifest.read(Path(fitted.checkpoint))
    assert (manifest.lineage.steps, manifest.weights) == (1, "none")
    assert manifest.calibration.questions > 500
    assert fitted.accuracy > 0.9 > 0.6 > fitted.letter_logits and fitted.ece < 0.08
    assert not fitted.failed_rules
    assert is_right(get_answers(fitted.model))


def test_the_report_shows_the_frozen_baseline_on_the_same_questions(fitted):
    frozen = fitted.frozen_encoder
    assert (frozen.questions, frozen.model_accuracy) == (fitted.questions, pytest.approx(fitted.accuracy))
    assert frozen.accuracy > 0.85
    assert f"it has {frozen.accuracy:.1%} and this model" in Path(fitted.report).read_text()


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_recipe_trains_and_serves_only_the_first_layers(cluster, backbone_of, tmp_path, family):
    stages = "train.stages=[{tune: full, steps: 2}]"
    path = write_toy_recipe(tmp_path, backbone_of(family), rows=60)
    checkpoint = Path(train_recipe(load_recipe(path, ["layers=1", "train.workers=1", stages])).checkpoint)
    names = json.loads((checkpoint / "backbone/model.safetensors.index.json").read_text())["weight_map"]
    assert {number for name in names for number in re.findall(r"layers?\.(\d)", name)} == {"0"}
    assert Decider.load(checkpoint).decide({"state": "a red box", "x_ask": "all"})["answers"]
    with pytest.raises(InputError, match="layers: The model has 2 layers, so it cannot keep 3"):
        train_recipe(load_recipe(path, ["layers=3"]))


def test_the_recipe_chooses_the_guards_warnings(fitted):
    decider = Decider.load(fitted.model)
    assert "x_warnings" not in decider.decide(REQUEST | {"state": "большая зелёная коробка"})
    warnings = decider.decide(REQUEST | {"state": "коробка " * 50})["x_warnings"]
    assert [warning["type"] for warning in warnings] == ["length"]


def test_an_option_that_training_never_saw_keeps_most_of_the_backbones_opinion(fitted, backbone_of):
    question = QUESTIONS["colour"] | {"criteria": {"small": None, "square box": None}}

    def gap(model):
        engine = fetch_model(model).engine()
        ((logits,),) = engine.logits(render(engine.renderer, [REQUEST | {"questions": {"q": question}}]))
        return float(logits[1] - logits[0])

    assert gap(fitted.model) == pytest.approx(0.8 * gap(f"base:{backbone_of('bert')}"), rel=0.01)


def test_an_exact_fit_replays_every_old_row_at_the_recipes_share(fitted, backbone_of, tmp_path):
    recipe = toy(tmp_path, backbone_of("bert"), f"start_from={fitted.model}", "replay=0.2", FIT[0])
    dataset = Dataset.at(fitted.dataset)
    count = dataset.manifest().counts["train"]
    records = TrainingRecords(recipe, dataset, [dataset], exact=[0])
    (step,) = records.steps()
    times = records.times_drawn(step)
    assert sorted(times) == list(range(2 * count))
    replayed = sum(times[row] for row in range(count, 2 * count))
    assert replayed / sum(times.values()) == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("value", ["false", "off", "True", "none"])
def test_the_baseline_is_no_switch(backbone, tmp_path, value):
    with pytest.raises(InputError, match="baseline: name an encoder, or give null"):
        toy(tmp_path, backbone, f"baseline={value}")


@pytest.mark.slow
def test_a_fit_is_the_same_on_one_worker_and_under_zero_3(fitted, backbone_of, tmp_path):
    for how in ("train.workers=1", "train.zero=3"):
        again = train_recipe(toy(tmp_path, backbone_of("bert"), *FIT, how))
        for name, answer in get_answers(again.checkpoint).items():
            assert numbers(answer) == pytest.approx(numbers(get_answers(fitted.checkpoint)[name]), abs=0.01)


def test_a_child_is_tuned_by_every_kind_of_stage_and_keeps_its_parents_guard(fitted, backbone_of, tmp_path):
    stages = (
        "[{tune: lora, objective: rlcd, steps: 2}, {tune: full, objective: paired, steps: 2},"
        " {tune: head, objective: brier, steps: 2}, {tune: head}]"
    )
    overrides = [
        f"start_from={fitted.model}",
        f"train.stages={stages}",
        "train.lr=1e-4",
        "train.keep=last",
        "guard=null",
        *FIT[1:],
    ]
    result = train_recipe(toy(tmp_path, backbone_of("bert"), *overrides))
    manifest = Manifest.read(Path(result.checkpoint))
    assert (result.steps, manifest.weights, manifest.calibration) == (7, "full+adapter", None)
    assert manifest.profile.silenced == ["script", "novelty", "off_topic"]
    assert is_right(get_answers(result.checkpoint))
    with pytest.raises(InputError, match=r"`layout` is joint, and .* was trained with apart"):
        train_recipe(toy(tmp_path, backbone_of("bert"), f"start_from={fitted.model}", "layout=joint"))


@pytest.mark.parametrize("zero", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_joint_layout_learns_with_checkpointing(cluster, backbone_of, tmp_path, zero):
    stages = "[{tune: head, steps: 2}, {tune: full, steps: 90}]"
    overrides = ["name=joint", "layout=joint", "train.lr=3e-3", f"train.stages={stages}"]
    saving = [f"train.zero={zero}", "train.gradient_checkpointing=true"]
    result = run_recipe(toy(tmp_path, backbone_of("modernbert"), *overrides, *saving))
    assert result.accuracy > result.majority + 0.2
    assert all(result.checks[name]["passed"] for name in ("isolation", "packed", "forgery"))
    assert result.letter_questions and result.frozen_encoder is None


@pytest.mark.parametrize("zero", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_pair_scorer_learns_in_every_kind_of_stage(cluster, tmp_path, zero):
    stages = "[{tune: head, steps: 2}, {tune: full, steps: 60}, {tune: lora, steps: 2, lr: 1e-5}]"
    overrides = [
        "name=pair",
        "train.lr=2e-3",
        f"train.stages={stages}",
        f"train.zero={zero}",
        "baseline=null",
    ]
    result = run_recipe(
        toy(tmp_path, save_pair_scorer(tmp_path / "scorer", initializer_range=0.1), *overrides)
    )
    assert fetch_model(result.model).manifest.spec.template.layout == "pair"
    assert result.accuracy > result.majority + 0.2
    assert all(result.checks[name]["passed"] for name in ("isolation", "packed", "forgery"))


def test_a_recipe_that_cannot_be_cross_validated_still_needs_a_calibration_split(
    cluster, backbone_of, tmp_path
):
    with pytest.raises(InputError, match="The calibration split is empty"):
        run_recipe(toy(tmp_path, backbone_of("bert"), "splits.calibration=0"))
