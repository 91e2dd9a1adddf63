"""Writes NAME.tar.xz, with what learning without labels stores.

That is a teacher's answers, a filled-in review sheet, a data set made from both, a student that knows its
topics and escalates, and a decision that it escalated.

python tests/formats/write_taught_archive.py NAME
"""

import csv
import json
import shutil

from writing import write_archive

TEACHER = "base:branchwise-tests/causal"


def write(root, scratch):
    from branchwise import Decider
    from branchwise.artifacts import snapshots
    from branchwise.cluster import session
    from branchwise.model.spec import Backbone
    from branchwise_pipelines.recipe.load import load_recipe
    from branchwise_pipelines.run import run_recipe
    from commands import branchwise
    from logged import answered, decision, write_log
    from tiny import save_backbone, save_encoder, sentence_files
    from toy_task import QUESTIONS, boxes, write_pile

    # As snapshots, so that no checkpoint names a folder.
    backbones = {
        "causal": save_backbone(scratch / "llama", hidden_size=16),
        "encoder": save_encoder(
            scratch / "bert", "bert", sentence_files(), hidden_size=16, max_position_embeddings=64
        ),
    }
    for name, folder in backbones.items():
        snapshots.save(Backbone(name=f"branchwise-tests/{name}", revision="0" * 40), None, folder)
    colours = boxes(150)
    keys = {"teacher": TEACHER, "escalate": TEACHER, "off_topic": {"encoder": "branchwise-tests/encoder"}}
    keys["train"] = {"workers": 1, "steps": 2}
    recipe = write_pile(root, "branchwise-tests/causal", [(text, "") for text in colours], **keys)
    sheet = root / "sheet.csv"
    branchwise(
        "review",
        "base:branchwise-tests/encoder",
        root / "pile.csv",
        "--recipe",
        recipe,
        "--rows",
        8,
        "--random",
        0.5,
        "--out",
        sheet,
        cwd=root,
    )
    with sheet.open(newline="", encoding="utf-8-sig") as file:
        rows = [row | {"colour": colours[row["text"]], "source": ""} for row in csv.DictReader(file)]
    with sheet.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    with session.connected():
        result = run_recipe(load_recipe(recipe, [f"reviewed={sheet}"]))
    shutil.copytree(result.checkpoint, root / "student")
    shutil.copytree(result.dataset, root / "dataset")
    for path in (root / "home").iterdir():
        if path.name not in ("teachers", "backbones"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    narrow_request = answered(QUESTIONS["colour"], [0.7, 0.2, 0.1], "red", answered_by=TEACHER)
    write_log(root / "log", [decision(colour=narrow_request)])

    states = [*list(colours)[:20], "which which which what is is"]
    requests = [{"state": state, "questions": QUESTIONS} for state in states]
    expected = {"requests": requests, "student": Decider.load(root / "student").decide_many(requests)}
    (root / "expected.json").write_text(json.dumps(expected | {"reviewed": len(rows)}))


if __name__ == "__main__":
    write_archive(write, home="{scratch}/home")
