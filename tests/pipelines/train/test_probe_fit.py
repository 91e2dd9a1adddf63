"""A `head` stage of a chat model or a published one is one exact fit, which changes only its questions."""

import json
import random

import pytest
import yaml

from branchwise import Decider
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.versions import import_model
from branchwise.loading.resolve import fetch_model
from branchwise.registry.versions import Registry
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe, train_recipe
from published import save_any2jev, save_chat_model
from tiny import numbers, render
from toy_task import QUESTIONS

COLOURS = list(QUESTIONS["colour"]["criteria"])


def write_rows(path, count, seed, name="colour"):
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        colour = rng.choice(COLOURS)
        label = colour if name == "colour" else rng.random() < 0.9
        state = f"{seed} {number} " + f"{colour} " * 12
        rows.append({"state": state, "questions": {name: QUESTIONS[name] | {"label": label}}})
    path.write_text("\n".join(map(json.dumps, rows)))
    return rows


def fit_head(folder, start, count, seed, *overrides):
    rows = write_rows(folder / f"{seed}.jsonl", count, seed)
    recipe = {
        "name": "probed",
        "backbone": "replaced/by-the-start",
        "sources": [{"files": f"{seed}.jsonl"}],
        "splits": {"validation": 0, "calibration": 0, "test": 0, "cross_validate": True},
        "guard": [],
        "baseline": None,
    }
    if not start.startswith(("chat:", "hub:")):
        del recipe["backbone"]
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return load_recipe(folder / "recipe.yaml", [f"start_from={start}", "train.tune=head", *overrides]), rows


def measure(model, folder):
    rows = write_rows(folder / "new.jsonl", 40, 99)
    asked = [{"state": row["state"], "questions": {"colour": QUESTIONS["colour"]}} for row in rows]
    answers = (response["answers"]["colour"]["choice"] for response in Decider.load(model).decide_many(asked))
    return (
        sum(answer == row["questions"]["colour"]["label"] for answer, row in zip(answers, rows, strict=True))
        / 40
    )


def answer_others(model):
    questions = {name: QUESTIONS[name] for name in ("size", "round")}
    answers = Decider.load(model).decide({"state": "a large red box", "questions": questions})["answers"]
    assert not any("x_warnings" in answer for answer in answers.values())
    return [number for answer in answers.values() for number in numbers(answer)]


def test_a_head_reads_each_record_once_and_leaves_the_other_questions_as_calibrated(cluster, tmp_path):
    chat = import_model(f"chat:{save_chat_model(tmp_path / 'chat', num_hidden_layers=4)}").model
    write_rows(tmp_path / "round.jsonl", 60, 7, "round")
    start = calibrate(chat, tmp_path / "round.jsonl").model
    recipe, rows = fit_head(tmp_path, start, 150, 0)
    result = run_recipe(recipe)
    assert result.cross_validated
    assert result.accuracy > 0.9
    assert measure(start, tmp_path) < 0.6 < 0.9 < measure(result.model, tmp_path)
    assert answer_others(result.model) == pytest.approx(answer_others(start), abs=1e-5)
    assert answer_others(start) != pytest.approx(answer_others(chat), abs=0.01)
    renderer = fetch_model(start).load().renderer
    asked = [{"state": row["state"], "questions": {"colour": QUESTIONS["colour"]}} for row in rows]
    computed = Registry().client.get_run(result.run_id).data.metrics["train.tokens"]
    assert 0 < computed <= sum(each.compute_tokens for each in render(renderer, asked))
    (probe,) = fetch_model(result.model).manifest.spec.probes
    assert (probe.own_weight, probe.layer < 4) == (0, True)

    # A few more rows go on from that head.
    later = train_recipe(fit_head(tmp_path, result.model, 4, 1)[0]).checkpoint
    assert fetch_model(later).manifest.spec.probes == [probe]
    assert measure(later, tmp_path) > 0.9


@pytest.mark.slow
def test_a_published_model_gets_a_head_on_two_workers_and_then_an_adapter(cluster, tmp_path):
    save_any2jev(save_chat_model(tmp_path / "base", num_hidden_layers=4), tmp_path / "published")
    start = f"hub:{tmp_path / 'published'}"
    stages = "train.stages=[{tune: head}, {tune: lora, steps: 2, lr: 1e-5}]"
    recipe, _ = fit_head(tmp_path, start, 150, 0, stages, "train.workers=2", "train.zero=3")
    assert measure(start, tmp_path) < 0.6 < 0.9 < measure(train_recipe(recipe).checkpoint, tmp_path)
