"""Writes NAME.tar.xz, with a small sample of every stored format as this release writes it.

python tests/formats/write_archive.py NAME
"""

import asyncio
import json
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))

TYPED = {
    "costs.yaml": "version: 1\ncosts:\n  colour: {error: 5, review: 1}\n",
    "policy.yaml": "version: 1\nat_least: {accuracy: 0.25}\nper_task: off\n",
}


def write(root):
    from branchwise import Decider, Request
    from branchwise.artifacts import snapshots
    from branchwise.cluster import session
    from branchwise.contract.redaction import Redactor
    from branchwise.formats.decision_log import DecisionLog, Outcome, dump_line, new_request_id
    from branchwise.loading.resolve import fetch_model
    from branchwise.model.spec import Backbone
    from branchwise_cli.main import branchwise
    from branchwise_serve.ingress.decision_log import DecisionLogger
    from branchwise_serve.observability.metrics import Monitor
    from branchwise_serve.settings import DecisionSettings
    from tiny import save_backbone
    from toy_task import QUESTIONS, write_toy_recipe

    def run(line):
        branchwise(line.split(), standalone_mode=False)

    # As a snapshot, so that no checkpoint names a folder.
    weights = save_backbone(root / "weights", hidden_size=16, intermediate_size=16, head_dim=4)
    snapshots.save(Backbone(name="branchwise-tests/tiny", revision="0" * 40), None, weights)
    shutil.rmtree(weights)
    write_toy_recipe(root, "branchwise-tests/tiny", rows=200)
    for name, text in TYPED.items():
        (root / name).write_text(text)
    request = Request(state="the large blue round", questions=QUESTIONS)
    labelled = {"state": "a", "questions": {"round": QUESTIONS["round"] | {"label": True}}}
    (root / "records.jsonl").write_text(json.dumps(labelled) + "\n")

    async def decide(log):
        settings = DecisionSettings(location=str(log.root), explore={"colour": 0.1})
        recorder, ids = DecisionLogger(settings, Monitor()), [new_request_id() for _ in range(3)]
        for own in ids:
            await recorder.note(own, [fetch_model("models:/boxes/1")], request, 1, response.model_dump())
        await recorder.close()
        return ids

    with session.connected():
        stages = "train.stages=[{tune:full,steps:2},{tune:lora,steps:4}]".replace(":", ": ")
        branchwise(
            ["run", "recipe.yaml", stages, "train.workers=1", "train.lora_rank=2", "--name=first"],
            standalone_mode=False,
        )
        run("models promote models:/boxes/1 --force --reason fixture")
        run("calibrate models:/boxes/1 records.jsonl")
        run("models canary models:/boxes/2 --shadow")
        run("models export models:/boxes/1 export --records")
        run("score models:/boxes/1 boxes.csv --out scores --actors 1")
        response = Decider.load("models:/boxes/1").decide(request)
        (root / "expected.json").write_text(json.dumps([request.model_dump(), response.model_dump()]))
        ids = asyncio.run(decide(log := DecisionLog.create("log", {})))
        said = [{"label": "blue"}, {"was_right": True}, {"label": "red"}]
        told = (
            Outcome(request_id=own, question="colour", **each) for own, each in zip(ids, said, strict=True)
        )
        log.append("outcomes", [dump_line(own.received(Redactor({}))) for own in told])
        run(f"feedback erase log {ids[-1]}")

    # As text, since the tests must move its paths.
    with closing(sqlite3.connect(root / "home/mlflow.db")) as database:
        (root / "registry.sql").write_text("\n".join(database.iterdump()))
    (root / "home/mlflow.db").unlink()
    (root / "written-at").write_text(str(root))
    for cache in ("downloads", "reports"):
        shutil.rmtree(root / "home" / cache)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="formats-") as folder:
        home = f"{folder}/home"
        os.environ.update(
            BRANCHWISE_HOME=home, BRANCHWISE_STORAGE=home, BRANCHWISE_USER="tests", HF_HUB_OFFLINE="1"
        )
        for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
            os.environ.pop(name, None)
        archive = HERE.resolve() / f"{sys.argv[1]}.tar.xz"
        os.chdir(folder)
        write(Path(folder))
        with tarfile.open(archive, "x:xz") as file:
            file.add(".")
