"""A stored encoder gives the answers that it gave. A failure is mended in the code, never in the archive."""

import json
import tarfile

import pytest

from archives import ARCHIVES
from branchwise import Decider
from tiny import numbers


@pytest.mark.parametrize("layout", ["apart", "joint"])
@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("encoder-*.tar.xz")), ids=lambda path: path.name)
def test_an_encoder_gives_the_answers_that_it_gave(archive, layout, tmp_path, monkeypatch):
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    stored = json.loads((tmp_path / "expected.json").read_text())
    responses = Decider.load(tmp_path / layout).decide_many(stored["requests"])
    for response, expected in zip(responses, stored[layout], strict=True):
        assert response["usage"] == expected["usage"]
        for name, answer in expected["answers"].items():
            assert numbers(response["answers"][name]) == pytest.approx(numbers(answer), abs=1e-5)
