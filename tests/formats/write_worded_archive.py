"""Writes NAME.tar.xz, with a cross-validated encoder behind a words tier, its data set and its answers.

python tests/formats/write_worded_archive.py NAME
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))


def write(root, scratch):
    from branchwise import Decider
    from branchwise.artifacts import snapshots
    from branchwise.model.spec import Backbone
    from branchwise_pipelines.optimize import search
    from tiny import save_encoder, sentence_files
    from toy_task import QUESTIONS
    from worded import draw_records, set_thresholds, train_blend

    # As a snapshot, so that no checkpoint names a folder.
    weights = save_encoder(scratch / "weights", "bert", sentence_files(64), hidden_size=16)
    snapshots.save(Backbone(name="branchwise-tests/encoder", revision="0" * 40), None, weights)
    result = train_blend(Path(), "branchwise-tests/encoder")
    search.suited_precisions = lambda: ["fp32"]
    optimised = search.optimize(result.model, result.dataset, 0.5, (), 0)
    shutil.copytree(search.fetch_model(optimised.model).checkpoint.folder, root / "worded")
    set_thresholds(root / "worded", 0.8)
    shutil.copytree(result.dataset, root / "dataset")
    shutil.copytree(scratch / "home/backbones", root / "home/backbones")
    states = [*(record["state"] for record in draw_records(30, seed=1)), "большая коробка"]
    requests = [{"state": state, "questions": QUESTIONS} for state in states]
    expected = {"requests": requests, "worded": Decider.load(root / "worded").decide_many(requests)}
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="formats-") as folder, tempfile.TemporaryDirectory() as work:
        os.environ.update(
            BRANCHWISE_HOME=f"{work}/home", BRANCHWISE_STORAGE=f"{work}/home", HF_HUB_OFFLINE="1"
        )
        archive = HERE.resolve() / f"{sys.argv[1]}.tar.xz"
        os.chdir(work)
        write(Path(folder), Path(work))
        with tarfile.open(archive, "x:xz") as file:
            file.add(folder, ".")
