"""A stored model gives the answers that it gave. A failure is mended in the code, never in the archive."""

import json
import tarfile

import pytest

from archives import ARCHIVES
from branchwise import Decider
from tiny import numbers

MODELS = {"encoder-1": ["apart", "joint"], "foreign-1": ["chat", "any2jev", "kev", "laya", "jev"]}


@pytest.mark.parametrize(("archive", "model"), [(name, model) for name in MODELS for model in MODELS[name]])
def test_a_model_gives_the_answers_that_it_gave(archive, model, tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / f"{archive}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    stored = json.loads((tmp_path / "expected.json").read_text())
    responses = Decider.load(tmp_path / model).decide_many(stored["requests"])
    for response, expected in zip(responses, stored[model], strict=True):
        assert response["usage"] == expected["usage"]
        for name, answer in expected["answers"].items():
            assert numbers(response["answers"][name]) == pytest.approx(numbers(answer), abs=1e-5)
