"""The commands of the guide from no labels to a cheap model, run in a shell on pretrained models."""

import csv
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import openpyxl
import pytest

from calling import a_replica, endpoint, metric, status, wait_for
from commands import shell
from pages import ROOT, blocks

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/no-labels.md"
URL = "http://127.0.0.1:8000"
# The guide's own would take a quarter of an hour on two cores.
CHAT, SMALLER = "SmolLM2-1.7B-Instruct", "SmolLM2-135M-Instruct"


def fill_in(path):
    with Path("tickets.csv").open(newline="") as file:
        teams = {row["message"]: row["team"] for row in csv.DictReader(file)}
    workbook = openpyxl.load_workbook(path)
    for text, answer, *_ in list(workbook["review"])[1:]:
        answer.value = teams[text.value]
    workbook.save(path)


def test_the_guide_leads_from_an_unlabelled_file_to_a_pair_that_learns_from_its_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(ROOT / "docs/tickets.csv", tmp_path)
    steps = [block.replace(CHAT, SMALLER) for block in blocks(PAGE, "sh")]
    _, strip, init, teach, review, again, escalate, serve, curl, learn = steps

    shell(strip + init)
    recipe = tmp_path / "inbox.yaml"
    assert CHAT in recipe.read_text()
    recipe.write_text(recipe.read_text().replace(CHAT, SMALLER))
    printed = shell(teach)
    assert "agreement" in printed and "accuracy" not in printed
    shell(review)
    fill_in("review-1.xlsx")
    assert "accuracy" in shell(again)
    # So weak a teacher need not pass the gate.
    shell(escalate.rstrip() + " --force --reason test")

    with endpoint(tmp_path, *shlex.split(serve)[2:]) as (url, command):

        def answers():
            return json.loads(shell(curl.replace(URL, url)))["answers"]

        assert status(url)["models"][0]["escalates_to"] == {"model": SMALLER, "replicas": 1}
        refund = answers()["refund"]
        assert (refund["x_model"], refund["x_escalated"]) == (SMALLER, "untrained")
        a_replica(command, "model-1").kill()
        refund = answers()["refund"]
        assert (refund["x_model"], refund["x_action"]) == ("inbox/3", "review")
        assert refund["x_warnings"][-1]["type"] == "escalation_failed"
        wait_for(lambda: answers()["refund"]["x_model"] == SMALLER)
        assert metric(url, "escalations_total", reason="untrained", outcome="answered") == 2
        for number in range(50):
            shell(curl.replace(URL, url).replace("my order", f"order {number}"))

    shell(learn)
    assert "refund" in json.loads(shell("branchwise models show models:/inbox/4 --json"))["questions"]
