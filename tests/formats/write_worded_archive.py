"""Writes NAME.tar.xz, with a cross-validated encoder behind a words tier, its data set and its answers.

python tests/formats/write_worded_archive.py NAME
"""

import json
import os
import shutil
from pathlib import Path

from writing import write_archive


def write(root, scratch):
    from branchwise import Decider
    from branchwise.artifacts import snapshots
    from branchwise.model.spec import Backbone
    from branchwise_pipelines.optimize import search
    from tiny import save_encoder, sentence_files
    from toy_task import QUESTIONS
    from worded import draw_records, set_thresholds, train_blend

    os.chdir(scratch)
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
    write_archive(write, home="{scratch}/home", storage="{scratch}/home")
