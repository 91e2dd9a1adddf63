"""A task of which words can answer most, and a cross-validated encoder for it."""

import csv
import random

import yaml

from toy_task import COLOURS, QUESTIONS, SIZES

FILLER = ["the", "a", "of", "and", "box", "is", "it", "which", "what", "shape", "colour", "size"]


def draw_records(count, seed=0, noise=0.1):
    """That share of the answers is left out of the state, and so is a guess."""
    rng = random.Random(seed)
    records = []
    for _ in range(count):
        colour, size, shape = rng.choice(COLOURS), rng.choice(SIZES), rng.choice(["round", "square"])
        told = [word for word in (size, colour, shape) if rng.random() >= noise]
        labels = {"colour": colour, "size": SIZES.index(size), "round": shape == "round"}
        questions = {name: question | {"label": labels[name]} for name, question in QUESTIONS.items()}
        records.append({"state": " ".join([*rng.choices(FILLER, k=5), *told]), "questions": questions})
    return records


def set_thresholds(folder, threshold):
    """These words are as good as their backbone, so `optimize` leaves them no answer to be unsure of."""
    from branchwise.formats.manifest import Manifest
    from branchwise.lifecycle.revisions import write_revision

    manifest = Manifest.read(folder)
    for question in manifest.words.questions:
        question.threshold = threshold
    write_revision(folder, manifest)
    return str(folder)


def train_blend(folder, backbone):
    from branchwise import run

    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", *QUESTIONS])
        for record in draw_records(1200):
            colour, size, is_round = (question["label"] for question in record["questions"].values())
            writer.writerow([record["state"], colour, SIZES[size], is_round])
    questions = {name: question | {"label": name} for name, question in QUESTIONS.items()}
    recipe = {
        "name": "worded",
        "backbone": str(backbone),
        "baseline": None,
        "sources": [{"files": "rows.csv", "state": "text", "questions": questions}],
        "splits": {"validation": 0, "calibration": 0, "test": 0, "cross_validate": True},
        "off_topic": {"share": 0.1},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return run(folder / "recipe.yaml")
