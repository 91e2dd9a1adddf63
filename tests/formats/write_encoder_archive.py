"""Writes NAME.tar.xz, with an encoder's checkpoint in each layout, and the answers that they give.

python tests/formats/write_encoder_archive.py NAME
"""

import json

from writing import write_archive


def write(root, scratch):
    from answers import save_encoder_checkpoint
    from branchwise import Decider
    from branchwise.artifacts import snapshots
    from branchwise.model.spec import Backbone
    from tiny import save_encoder, sentence_files
    from toy_task import QUESTIONS

    # As a snapshot, so that no checkpoint names a folder.
    files = sentence_files(16, prompts={"query": "which "})
    save_encoder(scratch, "roberta", files, hidden_size=16, max_position_embeddings=258)
    snapshots.save(Backbone(name="branchwise-tests/encoder", revision="0" * 40), None, scratch)
    unseen = {"type": "noul", "criteria": {"true": "a red box", "false": {"colour": ["blue"]}}}
    states = ["the large blue round </s>", {"a": ["small red box"] * 9, "size": 3}]
    requests = [{"state": state, "questions": QUESTIONS | {"unseen": unseen}} for state in states]
    expected = {"requests": requests}
    for layout in ("apart", "joint"):
        folder = save_encoder_checkpoint(root / layout, "branchwise-tests/encoder", layout)
        expected[layout] = Decider.load(folder).decide_many(requests)
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_archive(write)
