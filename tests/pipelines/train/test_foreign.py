"""Chat models and published checkpoints go through the platform as any model does."""

import json
from pathlib import Path
from statistics import fmean

import pytest
import yaml

from branchwise import Decider, InputError
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.versions import import_model
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe, train_recipe
from published import save_any2jev, save_chat_model, save_laya
from tiny import numbers, render
from toy_task import QUESTIONS, write_toy_recipe

STATES = [
    f"a {size} {colour} {shape}"
    for size in ("small", "large")
    for colour in ("red", "blue")
    for shape in ("round", "square")
]


def toy(folder, start, *overrides, anchors=False):
    path = write_toy_recipe(folder, "")
    recipe = yaml.safe_load(path.read_text()) | {"start_from": str(start), "name": "foreign", "costs": {}}
    del recipe["backbone"]
    (source,) = recipe["sources"]
    if anchors:
        other = source | {
            "task": "shapes",
            "anchor": True,
            "questions": {"round": source["questions"].pop("round")},
        }
        recipe["sources"].append(other)
    path.write_text(yaml.safe_dump(recipe))
    return load_recipe(path, overrides)


def get_answers(model, name):
    requests = [{"state": state, "questions": {name: QUESTIONS[name]}} for state in STATES]
    return [response["answers"][name] for response in Decider.load(model).decide_many(requests)]


def flat(model, name):
    return [number for answer in get_answers(model, name) for number in numbers(answer)]


def test_a_hybrid_chat_model_learns_one_task_and_is_held_near_its_start_on_another(cluster, tmp_path):
    start = f"chat:{save_chat_model(tmp_path / 'chat', 'qwen3_5')}"
    recipe = toy(
        tmp_path, start, "train.stages=[{steps: 24, lr: 0.003, keep: last}]", "train.workers=1", anchors=True
    )
    # A random model cannot learn to read in a few steps, but it can learn which answer is the usual one.
    # Green is the middle option, so it has the same letter in both orders.
    rows = (f"{state} {n},{'green' if n else 'red'},small,{n == 0}" for n in range(16) for state in STATES)
    (tmp_path / "boxes.csv").write_text("\n".join(["text,colour,size,round", *rows]))
    result = run_recipe(recipe)
    assert "green" not in {answer["choice"] for answer in get_answers(start, "colour")}
    assert {answer["choice"] for answer in get_answers(result.model, "colour")} == {"green"}

    def yes_logits(model):
        engine = fetch_model(model).engine()
        requests = [{"state": state, "questions": {"round": QUESTIONS["round"]}} for state in STATES]
        return [float(row[1] - row[0]) for (row,) in engine.logits(render(engine.renderer, requests))]

    # Its labels would have driven these towards -2.7.
    assert fmean(yes_logits(start)) > 0
    assert yes_logits(result.model) == pytest.approx(yes_logits(start), abs=0.6)
    assert "anchored.accuracy of &#39;shapes&#39;" in Path(result.report).read_text().replace("<wbr>", "")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["any2jev", "laya"])
def test_training_goes_on_from_the_published_answers(cluster, tmp_path, kind):
    folder = tmp_path / kind
    if kind == "laya":
        save_laya(folder, temperature=[1, 1, 1], temperature_by_options={})
    else:
        model = save_any2jev(save_chat_model(tmp_path / "base", "qwen3_5_text"), folder)
        model.temperature = 1
        model.save(folder)
    recipe = toy(
        tmp_path, folder, "train.stages=[{steps: 2, lr: 1e-5}]", "train.zero=3", "train.validation_records=4"
    )
    before, after = flat(folder, "colour"), flat(train_recipe(recipe).checkpoint, "colour")
    assert after == pytest.approx(before, abs=0.02)
    assert after != pytest.approx(before, abs=1e-6)


def test_one_from_the_hub_is_imported_and_calibrated_and_stays_as_published(hub, tmp_path):
    base = save_chat_model(tmp_path / "base", "qwen3")
    save_any2jev(base, tmp_path / "repository/small")
    settings = tmp_path / "repository/small/any2jev.json"
    settings.write_text(settings.read_text().replace(str(base), hub.publish("tiny/base", base)))
    name = f"hub:{hub.publish('tiny/decides', tmp_path / 'repository')}/small"
    published = flat(name, "colour")
    assert fetch_model(name).uri == f"{name}@{hub.commit}"
    assert import_model(name).model == "models:/decides-small/1"
    assert flat("models:/decides-small/1", "colour") == pytest.approx(published, abs=1e-6)

    rows = (
        {"state": state, "questions": {"q": QUESTIONS["colour"] | {"label": "green"}}} for state in STATES
    )
    (tmp_path / "records.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert flat(calibrate(name, tmp_path / "records.jsonl").model, "colour") != pytest.approx(
        published, abs=1e-3
    )
    hub.requests.clear()
    assert flat(name, "colour") == published
    assert not hub.requests


def test_naming_a_backbone_replaces_a_published_start(tmp_path, backbone):
    assert toy(tmp_path, "hub:tiny/kev").start_from == "hub:tiny/kev"
    recipe = toy(tmp_path, "hub:tiny/kev", f"backbone={backbone}")
    assert (recipe.start_from, recipe.backbone) == (None, str(backbone))
    assert toy(tmp_path, "models:/mine/1", f"backbone={backbone}").start_from == "models:/mine/1"


def test_an_anchor_needs_a_start(tmp_path, backbone):
    with pytest.raises(InputError, match="needs `start_from`"):
        load_recipe(write_toy_recipe(tmp_path, backbone), ["sources.0.anchor=true"])
