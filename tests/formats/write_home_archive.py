"""Writes NAME.tar.xz, with a home in use: an encoder, a taught version that escalates, and their log.

The encoder redacts and reads two columns, and the larger model is a chat model in a folder.

python tests/formats/write_home_archive.py NAME
"""

import csv
import json
import os
import random
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "support"))
NEW = {"type": "noul", "instructions": "is the box large"}


def write_recipes(root):
    from published import save_chat_model
    from tiny import save_encoder, sentence_files
    from toy_task import QUESTIONS, boxes, write_pile

    save_encoder(root / "bert", "bert", sentence_files(), hidden_size=16, max_position_embeddings=64)
    save_chat_model(root / "chat", hidden_size=16)
    colours = boxes(400)
    with (root / "mail.csv").open("w", newline="") as file:
        rows = [
            (text, f"of {number}@box.org", colour) for number, (text, colour) in enumerate(colours.items())
        ]
        csv.writer(file).writerows([("text", "sender", "colour"), *rows])
    questions = {"colour": QUESTIONS["colour"] | {"label": "colour"}}
    recipe = {"name": "mail", "backbone": "./bert", "baseline": None, "redact": {"EMAIL": r"\S+@\S+"}}
    recipe["sources"] = [{"files": "mail.csv", "state": ["text", "sender"], "questions": questions}]
    (root / "mail.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    rows = [(text, colour if number % 2 else "") for number, (text, colour) in enumerate(colours.items())]
    write_pile(root, "./bert", rows, teacher="chat:./chat", escalate={"to": "chat:./chat", "share": 0.3})


def write(root):
    from branchwise import Decider
    from calling import call, endpoint
    from commands import branchwise
    from toy_task import QUESTIONS, boxes

    write_recipes(root)
    for name in ("mail", "pile"):
        branchwise("run", f"{name}.yaml")
        branchwise("models", "promote", f"models:/{name}/1", "--force", "--reason", "An archive.")
    rng = random.Random(0)
    labels = {}
    with endpoint(root, "models:/mail@champion", "models:/pile@champion", "--decisions", "log") as (url, _):
        for text, colour in boxes(120, seed=1).items():
            questions = {"colour": QUESTIONS["colour"], "new": NEW}
            request = {"model": rng.choice(["mail", "pile"]), "state": f"is {text}", "questions": questions}
            request_id = call(url, request)[2]["x-typesafe-request-id"]
            if rng.random() < 0.5:
                outcome = {"request_id": request_id, "question": "colour", "label": colour}
                assert call(url, {"outcomes": [outcome]}, "/v1/outcomes")[0] == 200
                labels[request["state"]] = colour

    states = [*boxes(6, seed=2), {"text": "red", "sender": "a@b"}, {"sender": "a@b", "text": "red"}]
    requests = [
        {"state": state, "questions": {"colour": QUESTIONS["colour"], "new": NEW}} for state in states
    ]
    expected = {name: Decider.load(f"models:/{name}/1").decide_many(requests) for name in ("mail", "pile")}
    (root / "expected.json").write_text(json.dumps(expected | {"requests": requests, "labels": labels}))

    (root / "written-at").write_text(str(root))
    with closing(sqlite3.connect(root / "home/mlflow.db")) as database:
        (root / "registry.sql").write_text("\n".join(database.iterdump()))
    for path in [*root.glob("home/mlflow.db*"), root / "stderr", root / "home/logs", root / "home/downloads"]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    from archives import HOME_IN_USE, occupied

    with occupied(HOME_IN_USE):
        os.environ.update(BRANCHWISE_HOME=f"{HOME_IN_USE}/home", BRANCHWISE_USER="test", HF_HUB_OFFLINE="1")
        os.chdir(HOME_IN_USE)
        write(HOME_IN_USE)
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "x:xz") as file:
            file.add(HOME_IN_USE, ".")
