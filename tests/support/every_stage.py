"""A short run through every way to tune, on records of uneven length and with uneven question types."""

import json
import random
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

from tiny import text
from toy_task import COLOURS, QUESTIONS

# A reward runs inside a worker in the middle of a step, so it is also the way to disturb one just there.
REWARD = """
import os, signal, time
from pathlib import Path

calls = 0

def reward(probabilities, question, record):
    global calls
    calls += 1
    if calls == 60:
        for order in Path(__file__).parent.glob("*.order"):
            try:
                order.rename(order.with_suffix(".obeyed"))
            except FileNotFoundError:
                continue
            os.kill(os.getpid(), signal.SIGKILL) if order.stem == "die" else time.sleep(600)
    return round(max(probabilities.values()), 1)
"""
STAGES = [
    {
        "steps": 3,
        "augment": {"none_right": 0.3, "drop_questions": 0.3, "filler": 0.3},
    },
    {"steps": 3, "objective": "rlcd", "cross_entropy_weight": 0},
    {"steps": 2, "tune": "full", "objective": "paired", "td_lambda": 0.5},
    {"steps": 2, "tune": "head", "objective": "brier"},
    {"steps": 2, "objective": "feedback"},
    {"steps": 8, "objective": "reward", "reward": "disturb.py:reward", "noise_draws": 8},
]
STEPS = sum(stage["steps"] for stage in STAGES)


def write_recipe(folder, backbone):
    rng = random.Random(0)
    answers = {
        "colour": lambda: rng.choice(
            [{"label": "red"}, {"feedback": {"action": rng.choice(COLOURS), "outcome": 1}}]
        ),
        "size": lambda: {"label": rng.randrange(3)},
        "round": lambda: rng.choice([{"label": True}, {"feedback": {"action": True, "outcome": 0}}]),
    }
    with (folder / "records.jsonl").open("w") as file:
        for number in range(60):
            # One question each and three records a step, so a worker always lacks some type.
            name, turns = rng.choice(list(QUESTIONS)), [f"{number}", text(rng, 60)]
            questions = {name: QUESTIONS[name] | answers[name]()}
            print(
                json.dumps({"state": turns, "conversation": number % 3 == 0, "questions": questions}),
                file=file,
            )
    (folder / "disturb.py").write_text(REWARD)
    train = {"batch_size": 3, "lr": 1e-4, "validation_records": 2, "keep": "last", "validate_every": 100}
    recipe = {
        "name": "stages",
        "backbone": str(backbone),
        "baseline": None,
        "sources": [{"files": "records.jsonl"}],
        "readouts": {"choice": "leaf", "score": "pointer"},
        "train": train | {"stages": STAGES},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def weights(checkpoint):
    """By part of the checkpoint."""
    folder = Path(checkpoint)
    files = {
        "head": "head.safetensors",
        "adapter": "adapter/*.safetensors",
        "backbone": "backbone/*.safetensors",
    }
    return {
        part: {
            name: value.float() for path in folder.glob(pattern) for name, value in load_file(path).items()
        }
        for part, pattern in files.items()
    }


def flat(tensors, containing=""):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if containing in name])


def assert_same_weights(checkpoint, other):
    torch.testing.assert_close(weights(checkpoint), weights(other), atol=0, rtol=0)


def curve(mlflow, result, name):
    points = sorted(mlflow.get_metric_history(result["run_id"], name), key=lambda point: point.step)
    assert len({point.step for point in points}) == len(points)
    return {point.step: point.value for point in points}
