"""The mechanics of benchmarks/replay.py on a tiny backbone. Nothing here depends on how well it learns."""

import random

import pytest

from replay import replay
from tiny import text

pytestmark = pytest.mark.slow


def messages(count, seed):
    rng = random.Random(seed)
    return [(f"{text(rng, 6)} {number % 20} {number}", f"intent {number % 20}") for number in range(count)]


def test_outcomes_are_matched_and_a_retrained_version_takes_over_with_no_request_lost(
    backbone, tmp_path, monkeypatch
):
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path))
    splits = {"validation": 0.15, "calibration": 0.15, "test": 0.15}
    figures = replay(tmp_path, messages(600, 0), messages(100, 1), 20, backbone=str(backbone), splits=splits)

    sent = figures["sent"]
    assert sent["mistaken"] > 0
    assert figures["outcomes"] == {
        "used": sent["outcomes"],
        "duplicate": sent["repeated"] + sent["mistaken"],
        "replaced": sent["mistaken"],
        "unmatched": 0,
    }
    assert figures["alerts"] == []
    assert figures["later"]["models"] == ["bank/2"]
    assert figures["logged"] == figures["requests"]
    assert figures["old_version_exactly"]["decisions"] == figures["later"]["outcomes"]
