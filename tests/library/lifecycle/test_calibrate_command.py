"""What `calibrate` tells its user."""

import logging

import numpy as np

from answers import save_checkpoint, write_records
from branchwise import Decider
from branchwise.lifecycle.calibrate import calibrate
from toy_task import QUESTIONS, boxes


def test_it_says_which_scores_levels_it_has_just_placed(backbone, tmp_path, caplog):
    caplog.set_level(logging.INFO, "branchwise")
    folder, states = str(save_checkpoint(tmp_path / "model", backbone)), list(boxes(60))

    def calibrate_on(name, labels):
        records = [
            {"state": state, "questions": {name: QUESTIONS[name] | {"label": label}}}
            for state, label in zip(states, labels, strict=True)
        ]
        caplog.clear()
        calibrate(folder, write_records(tmp_path / f"{name}.jsonl", records))
        return caplog.text

    responses = Decider.load(folder).decide_many({"state": each, "questions": QUESTIONS} for each in states)
    ranks = np.argsort([response["answers"]["size"]["score"] for response in responses]).argsort()
    assert "placed the levels of 'size'" in calibrate_on("size", (ranks // 20).tolist())
    assert "placed" not in calibrate_on("round", ["round" in state for state in states])
