"""A stored model gives the answers that it gave. A failure is mended in the code, never in the archive."""

import json
import tarfile

import pytest

from archives import ARCHIVES
from branchwise import Decider
from branchwise.formats.manifest import Manifest
from tiny import numbers

MODELS = {
    "encoder-1": ["apart", "joint"],
    "foreign-1": ["chat", "any2jev", "kev", "laya", "jev"],
    "optimised-1": ["causal", "encoder"],
}


@pytest.mark.parametrize(("archive", "model"), [(name, model) for name in MODELS for model in MODELS[name]])
def test_a_model_gives_the_answers_that_it_gave(archive, model, tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / f"{archive}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    stored = json.loads((tmp_path / "expected.json").read_text())
    # Another machine's fp32 may tip some of int8's integers, so the numbers are those of fp32.
    responses = Decider.load(tmp_path / model, precision="fp32").decide_many(stored["requests"])
    for response, expected in zip(responses, stored[model], strict=True):
        assert response["usage"] == expected["usage"]
        for name, answer in expected["answers"].items():
            assert numbers(response["answers"][name]) == pytest.approx(numbers(answer), abs=1e-5)


@pytest.mark.parametrize("model", MODELS["optimised-1"])
def test_an_optimised_model_keeps_its_depth_and_its_precision(model, tmp_path):
    with tarfile.open(ARCHIVES / "optimised-1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    manifest = Manifest.read(tmp_path / model)
    assert (manifest.spec.layers, manifest.precision) == (1, "int8")
