"""Writes NAME.tar.xz: a home with a run that was stopped, and the answers that it gives once resumed.

It uses only the command, so PYTHONPATH may name any release.

python tests/formats/write_unfinished_run.py NAME
"""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMMAND = [sys.executable, "-m", "branchwise_cli"]
RUN = [
    *("run", "recipe.yaml", "--name=stopped", "train.workers=2", "train.lora_rank=2"),
    *("train.checkpoint_every=5", "train.keep=last"),
    "train.stages=[{tune: head, steps: 3}, {objective: rlcd, steps: 40, lr: 0.003}]",
]


def copy_inputs(root):
    with tarfile.open(HERE / "version-1.tar.xz") as archive:
        wanted = ("./home/backbones", "./boxes.csv", "./recipe.yaml", "./expected.json")
        archive.extractall(root, [file for file in archive if file.name.startswith(wanted)], filter="data")


def stop_midway(root):
    def saved_step():
        files = root.glob("home/runs/*/progress.json")
        return max((json.loads(file.read_bytes())["saved_step"] or 0 for file in files), default=0)

    with subprocess.Popen([*COMMAND, *RUN]) as driver:
        while saved_step() < 10:
            assert driver.poll() is None
            time.sleep(0.01)
        driver.send_signal(signal.SIGINT)
    assert 10 <= saved_step() < 40


def answers_once_resumed(root):
    subprocess.run([*COMMAND, *RUN], check=True)
    request, _ = json.loads((root / "expected.json").read_text())
    decide = [*COMMAND, "decide", "models:/boxes/1", "-"]
    return request, json.loads(subprocess.check_output(decide, input=json.dumps(request).encode()))


def write(root, kept):
    copy_inputs(root)
    stop_midway(root)
    shutil.copytree(root, kept, ignore=shutil.ignore_patterns("mlflow.db", "downloads", ".ray"))
    # As text, since the tests must move its paths.
    with closing(sqlite3.connect(root / "home/mlflow.db")) as database:
        (kept / "registry.sql").write_text("\n".join(database.iterdump()))
    (kept / "written-at").write_text(str(root))
    (kept / "arguments.json").write_text(json.dumps(RUN))
    (kept / "expected.json").write_text(json.dumps(answers_once_resumed(root)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="formats-") as folder:
        root, kept = Path(folder, "root"), Path(folder, "kept")
        root.mkdir()
        home = str(root / "home")
        os.environ.update(
            BRANCHWISE_HOME=home, BRANCHWISE_STORAGE=home, BRANCHWISE_USER="tests", HF_HUB_OFFLINE="1"
        )
        for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
            os.environ.pop(name, None)
        os.chdir(root)
        write(root, kept)
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "x:xz") as file:
            file.add(kept, ".")
