"""Writes NAME.tar.xz, with a chat model that replies in words, has probes and has placed a Score's levels.

python tests/formats/write_probed_archive.py NAME
"""

import json

from writing import write_archive


def write(root, scratch):
    import torch

    from branchwise import Decider
    from branchwise.artifacts import snapshots, weights
    from branchwise.contract.trained import TrainedQuestion
    from branchwise.formats.manifest import Calibration, QuestionCalibration
    from branchwise.loading.resolve import fetch_model
    from branchwise.model.spec import Backbone, Probe
    from published import save_chat_model
    from toy_task import QUESTIONS

    save_chat_model(scratch, hidden_size=16, intermediate_size=16, head_dim=4, num_hidden_layers=3)
    snapshots.save(Backbone(name="branchwise-tests/probed", revision="0" * 40), None, scratch)
    model = fetch_model("chat:branchwise-tests/probed")
    network = model.load()
    scale = {
        "type": "score",
        "instructions": "how red",
        "criteria": ["not red", "red", "very red", "very very red"],
    }
    asked = {"colour": QUESTIONS["colour"], "round": QUESTIONS["round"], "scale": scale}
    colour, is_round, placed = (TrainedQuestion.build(*pair) for pair in asked.items())
    network.use_spec(
        network.spec.model_copy(update={"questions": [colour, is_round, *network.spec.questions]})
    )
    probes = [Probe(asked=colour, layer=2, own_weight=0), Probe(asked=is_round, layer=1, own_weight=0.5)]
    network.use_probes(probes, [torch.randn(len(each.asked.question.outcomes), 17) / 4 for each in probes])
    own = QuestionCalibration(asked=placed, temperature=1, slope=3, biases=[0, 1, 0.5, -1], rows=30)
    calibration = Calibration(temperature=1.5, questions=30, by_question=[own])
    manifest = model.manifest.model_copy(update={"spec": network.spec, "calibration": calibration})
    weights.save(network, manifest, [], root / "probed")
    unseen = {"type": "choice", "criteria": {"large_box": None, "large": "a", "the red": None}}
    mixes = [{"colour": asked["colour"]}, asked | {"unseen": unseen, "size": QUESTIONS["size"]}]
    requests = [
        {"state": state, "questions": mix} for state in ("the large blue round", {"a": 3}) for mix in mixes
    ]
    expected = {"requests": requests, "probed": Decider.load(root / "probed").decide_many(requests)}
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_archive(write)
