"""A task whose three answers are written in its state, as a CSV and a recipe."""

import csv
import random

import yaml

COLOURS, SIZES = ["red", "green", "blue"], ["small", "medium", "large"]
QUESTIONS = {
    "colour": {"type": "choice", "instructions": "which colour", "criteria": dict.fromkeys(COLOURS)},
    "size": {"type": "score", "instructions": "what size", "criteria": SIZES},
    "round": {"type": "noul", "instructions": "is the shape round"},
}


def write_toy_recipe(folder, backbone, rows=400):
    rng = random.Random(0)
    with (folder / "boxes.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", *QUESTIONS])
        for _ in range(rows):
            colour, size, shape = rng.choice(COLOURS), rng.choice(SIZES), rng.choice(["round", "square"])
            filler = rng.choices(["the", "a", "of", "and", "box"], k=rng.randint(1, 4))
            writer.writerow([" ".join([*filler, size, colour, shape]), colour, size, shape == "round"])
    questions = {name: {**question, "label": name} for name, question in QUESTIONS.items()}
    recipe = {
        "name": "boxes",
        "backbone": str(backbone),
        "baseline": None,
        "guard": ["script", "novelty", "length"],  # `off_topic` would copy a pretrained encoder in
        "sources": [{"files": "boxes.csv", "state": "text", "questions": questions}],
        "costs": {"round": {"false_alarm": 1, "miss": 9}},
        "train": {
            "workers": 2,
            "batch_size": 16,
            "lr": 0.01,
            "stages": [{"steps": 120}, {"objective": "rlcd", "steps": 10, "lr": 0.0005}],
        },
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return folder / "recipe.yaml"


def boxes(count, seed=0):
    """Returns that many different states, each with its colour."""
    rng, found = random.Random(seed), {}
    while len(found) < count:
        colour = rng.choice(COLOURS)
        filler = rng.choices(["the", "a", "of", "and", "box"], k=rng.randint(1, 4))
        found[" ".join([*filler, rng.choice(SIZES), colour, rng.choice(["round", "square"])])] = colour
    return found


def write_pile(folder, backbone, rows, **keys):
    """Writes rows of a text and its colour, which may be empty, and a recipe for them."""
    with (folder / "pile.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "colour"), *rows])
    questions = {"colour": QUESTIONS["colour"] | {"label": "colour"}}
    source = {"files": "pile.csv", "state": "text", "questions": questions}
    recipe = {"name": "pile", "backbone": str(backbone), "baseline": None, "sources": [source]} | keys
    (folder / "pile.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return folder / "pile.yaml"
