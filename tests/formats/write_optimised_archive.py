"""Writes NAME.tar.xz, with a checkpoint of each family that is cut to one layer and runs in int8.

python tests/formats/write_optimised_archive.py NAME
"""

import json

from writing import write_archive


def write(root, scratch):
    from answers import save_checkpoint, save_encoder_checkpoint
    from branchwise import Decider
    from branchwise.artifacts import snapshots
    from branchwise.loading.resolve import fetch_model
    from branchwise.model.spec import Backbone
    from branchwise_pipelines.optimize.distillation import drop_layers
    from tiny import save_backbone, save_encoder, sentence_files
    from toy_task import QUESTIONS

    # As snapshots, so that no checkpoint names a folder.
    backbones = {
        "causal": save_backbone(scratch / "llama", hidden_size=16),
        "encoder": save_encoder(
            scratch / "bert", "bert", sentence_files(), hidden_size=16, max_position_embeddings=64
        ),
    }
    for name, folder in backbones.items():
        snapshots.save(Backbone(name=f"branchwise-tests/{name}", revision="0" * 40), None, folder)
    parents = {
        "causal": save_checkpoint(scratch / "causal", "branchwise-tests/causal"),
        "encoder": save_encoder_checkpoint(scratch / "encoder", "branchwise-tests/encoder", "apart"),
    }
    requests = [
        {"state": state, "questions": QUESTIONS} for state in ("the large blue round", {"a": "red box"})
    ]
    expected = {"requests": requests}
    for name, parent in parents.items():
        drop_layers(fetch_model(parent).with_manifest(precision="int8"), 1, root / name)
        expected[name] = Decider.load(root / name, precision="fp32").decide_many(requests)
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_archive(write)
