"""Writes NAME.tar.xz, with a tuned entailment model and the answers that it gives.

python tests/formats/write_pair_archive.py NAME
"""

import json

from writing import write_archive


def write(root, scratch):
    from answers import save_encoder_checkpoint
    from branchwise import Decider
    from branchwise.artifacts import snapshots
    from branchwise.formats.manifest import Manifest
    from branchwise.model.spec import Backbone
    from tiny import save_pair_scorer
    from toy_task import QUESTIONS

    labels = ("contradiction", "neutral", "entailment")
    save_pair_scorer(scratch, "bert", labels, hidden_size=16, max_position_embeddings=128)
    snapshots.save(Backbone(name="branchwise-tests/pair", revision="0" * 40), None, scratch)
    folder = save_encoder_checkpoint(root / "pair", "branchwise-tests/pair", "pair")
    manifest = Manifest.read(folder)
    manifest.spec.template.pair.reads_instructions = True
    manifest.write(folder)
    unseen = {
        "sides": {"type": "noul", "criteria": {"true": "a red box", "false": {"colour": ["blue"]}}},
        "names": {"type": "choice", "criteria": {"large_box": None, "a small_box": None, "p": "the red"}},
    }
    states = ["the large blue round </s>", {"a": ["small red box"] * 9, "size": 3}]
    requests = [{"state": state, "questions": QUESTIONS | unseen} for state in states]
    expected = {"requests": requests, "pair": Decider.load(folder).decide_many(requests)}
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_archive(write)
