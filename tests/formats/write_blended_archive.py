"""Writes NAME.tar.xz, with a cross-validated blend that makes a promise, its data set and its answers.

python tests/formats/write_blended_archive.py NAME
"""

import csv
import json
import os
import random
import shutil

import yaml
from writing import write_archive


def draw_row(rng):
    from toy_task import COLOURS, SIZES

    colour, amount = rng.choice(COLOURS), rng.randrange(300)
    sign, plan = rng.choice("😀😡"), rng.choice(["free", "paid"])
    text = " ".join([*rng.choices(["the", "a", "of", "and", "box"], k=4), colour, sign])
    state = {"text": text, "amount": amount, "plan": plan, "day": f"2024-03-{rng.randint(10, 28)}"}
    return state, {"colour": colour, "size": SIZES[amount // 100], "round": sign == "😀" and plan == "paid"}


def write(root, scratch):
    from branchwise import Decider, run
    from branchwise.artifacts import snapshots
    from branchwise.model.spec import Backbone
    from tiny import save_encoder, sentence_files
    from toy_task import QUESTIONS

    os.chdir(scratch)
    # As a snapshot, so that no checkpoint names a folder.
    weights = save_encoder(scratch / "weights", "bert", sentence_files(64), hidden_size=16)
    snapshots.save(Backbone(name="branchwise-tests/encoder", revision="0" * 40), None, weights)
    rng = random.Random(0)
    rows = [draw_row(rng) for _ in range(700)]
    with (scratch / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*rows[0][0], *QUESTIONS])
        writer.writeheader()
        writer.writerows(state | (labels if row < 600 else {}) for row, (state, labels) in enumerate(rows))
    questions = {name: question | {"label": name, "optional": True} for name, question in QUESTIONS.items()}
    recipe = {
        "name": "blended",
        "backbone": "branchwise-tests/encoder",
        "baseline": None,
        "sources": [{"files": "rows.csv", "state": list(rows[0][0]), "questions": questions}],
        "splits": {"validation": 0, "calibration": 0, "test": 0, "cross_validate": True},
        "promises": {"error_rate": 0.05, "min_recall": {"round": {"true": 0.8}}},
    }
    (scratch / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    result = run("recipe.yaml")
    shutil.copytree(result.checkpoint, root / "blended")
    shutil.copytree(result.dataset, root / "dataset")
    shutil.copytree(scratch / "home/backbones", root / "home/backbones")
    states = [*(draw_row(rng)[0] for _ in range(20)), "большая коробка", {"text": "red", "amount": "many"}]
    requests = [{"state": state, "questions": QUESTIONS} for state in states]
    expected = {"requests": requests, "blended": Decider.load(root / "blended").decide_many(requests)}
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_archive(write, home="{scratch}/home", storage="{scratch}/home")
