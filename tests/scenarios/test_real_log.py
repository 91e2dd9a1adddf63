"""The main job on real complaints: train, serve with a log, lose the ingress, and retrain from the log."""

import csv
import http.client
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from branchwise.artifacts.dataset import Dataset
from branchwise.formats.dataset import SPLITS
from branchwise.formats.decision_log import DecisionLog, read_lines
from calling import a_replica, call, endpoint, status, wait_for
from commands import branchwise
from pages import ROOT

COMPLAINTS = ROOT.parent / "shared/data/complaints"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not COMPLAINTS.is_dir(), reason="the complaints are in ../shared, which is not here"),
]


def read_rows(name):
    with (COMPLAINTS / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_result(*arguments):
    return json.loads(branchwise(*arguments, "--json").stdout)


def until_acknowledged(url, body, path, failures):
    """Retries as a caller would, and notes each try that got no reply or a refusal."""
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        try:
            code, _, headers = call(url, body, path)
        except (OSError, http.client.HTTPException) as error:
            code = type(getattr(error, "reason", error)).__name__
        if code == 200:
            return headers
        assert code in (503, 529) or isinstance(code, str)
        failures.append((path, code, body))
        time.sleep(0.5)
    raise AssertionError(f"{path} never answered")


def test_every_acknowledged_decision_and_outcome_survives_a_kill_and_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "home"))
    products = {row["product"] for row in read_rows("month1.csv")}
    rows = [row for row in read_rows("month2.csv") if row["product"] in products]

    starter = branchwise("init", COMPLAINTS / "month1.csv", "--label", "product").stdout
    (tmp_path / "complaints.yaml").write_text(starter)
    first = read_result("run", "complaints.yaml", "name=complaints", f"backbone={MINILM}", "baseline=null")
    branchwise("models", "promote", first["model"])

    acknowledged, failures, is_halfway = {}, [], threading.Event()

    def send(row):
        request = {"model": "complaints", "state": row["text"], "x_ask": "all"}
        headers = until_acknowledged(url, request, "/v1/systemone", failures)
        assert headers["x-branchwise-logged"] == "true"
        request_id = headers["x-typesafe-request-id"]
        outcome = {"request_id": request_id, "question": "product", "label": row["product"]}
        until_acknowledged(url, {"outcomes": [outcome]}, "/v1/outcomes", failures)
        acknowledged[request_id] = row["text"], row["product"]
        if len(acknowledged) >= len(rows) // 2:
            is_halfway.set()

    serving = endpoint(tmp_path, "models:/complaints@champion", "--decisions", "log")
    with serving as (url, process), ThreadPoolExecutor(4) as callers:
        ingress = a_replica(process, "ingress")
        sent = callers.map(send, rows)
        assert is_halfway.wait(600)
        ingress.kill()
        before_the_kill = len(acknowledged)
        list(sent)
        wait_for(lambda: [lost["role"] for lost in status(url)["lost_processes"]] == ["ingress"])
    assert before_the_kill < len(acknowledged) == len(rows)

    log = DecisionLog.open("log")
    decisions, outcomes = (
        [json.loads(line) for file in log.files(kind) for _, line in read_lines(file)]
        for kind in ("decisions", "outcomes")
    )
    states = {each["request_id"]: each["state"] for each in decisions}
    assert {(each["request_id"], each["label"]) for each in outcomes} == {
        (request_id, product) for request_id, (_, product) in acknowledged.items()
    }
    assert {key: states.get(key) for key in acknowledged} == {
        k: text for k, (text, _) in acknowledged.items()
    }
    # A decision is stored before its reply is sent, so the kill may have cut off a stored one's reply.
    cut_off = [
        body["state"] for _, code, body in failures if "state" in body and code != "ConnectionRefusedError"
    ]
    unacknowledged = {key: state for key, state in states.items() if key not in acknowledged}
    assert Counter(unacknowledged.values()) <= Counter(cut_off)

    recipe = {"name": "complaints", "start_from": "models:/complaints@champion", "replay": 0.2}
    (tmp_path / "again.yaml").write_text(yaml.safe_dump(recipe | {"sources": [{"decisions": "log"}]}))
    second = read_result("run", "again.yaml", "baseline=null")
    dataset = Dataset.at(second["dataset"])
    records = [record for split in SPLITS for _, record in dataset.records(split)]
    labels = [(each.x_request_id, each.questions["product"].label) for each in records]
    assert sorted(pair for pair in labels if pair[0] not in unacknowledged) == sorted(
        (request_id, product) for request_id, (_, product) in acknowledged.items()
    )
    assert second["model"] == "models:/complaints/2"
    counts = {
        "rows sent": len(rows),
        "acknowledged before the kill": before_the_kill,
        "failed tries": Counter(code for _, code, _ in failures),
        "decisions logged": len(decisions),
        "of those, never acknowledged": len(unacknowledged),
        "outcomes logged": len(outcomes),
        "records": len(records),
        "splits": dataset.manifest().counts,
        "test accuracy": [first["accuracy"], second["accuracy"]],
    }
    print(json.dumps(counts, indent=2))
