"""The tutorial's own commands, run in a shell on the pretrained encoder that `init` names."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from calling import endpoint
from commands import shell
from pages import ROOT, blocks

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/tutorial.md"
URL = "http://127.0.0.1:8000"


def list_keys(value):
    return {key: list_keys(inner) for key, inner in value.items()} if isinstance(value, dict) else None


def test_the_tutorial_leads_from_its_csv_to_a_promoted_endpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    setup, init, ingest, run, decide, thresholds, promote, serve, *curls = blocks(PAGE, "sh")

    # The first block installs Branchwise, and copies this file to a new folder.
    assert "cp docs/tickets.csv " in setup
    shutil.copy(ROOT / "docs/tickets.csv", tmp_path)
    shell(init)

    record, *responses = map(json.loads, blocks(PAGE, "json"))
    assert json.loads(shell(ingest)) == record
    *sentences, verdict, next_step = shell(run).splitlines()
    assert any(sentence.startswith("wants_call: It handles") for sentence in sentences)
    assert verdict == "models:/tickets/1 passes the gate."
    assert next_step == "Next: branchwise models promote models:/tickets/1"
    printed = [shell(decide)]
    assert "models:/tickets/2" in shell(thresholds)
    shell(promote)
    assert serve.startswith("branchwise serve ")
    with endpoint(tmp_path, *shlex.split(serve)[2:]) as (url, _):
        printed += [shell(curl.replace(URL, url)) for curl in curls]

    for response, shown in zip(map(json.loads, printed), responses, strict=True):
        assert response["model"] == shown["model"]
        assert list_keys(response) == list_keys(shown)
        assert response["answers"]["team"].get("x_action") == shown["answers"]["team"].get("x_action")
