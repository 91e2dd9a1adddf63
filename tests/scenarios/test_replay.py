"""The whole loop by its commands, on the pretrained backbone: Banking77, with six new intents midway.

With -s it prints the figures in docs/results.md.
"""

import csv
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml
from cli.commands import branchwise

from branchwise.formats.decision_log import DecisionLog, read_lines
from calling import KEY, call, endpoint, metric, status, wait_for

DATA = Path(__file__).parents[3] / "shared" / "data" / "banking77"
INSTRUCTIONS = "What does this bank customer's message ask about?"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not beside the checkout"),
]


def messages(name):
    with (DATA / name).open(newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def result(*arguments):
    return json.loads(branchwise(*arguments, "--json").stdout)


def test_outcomes_from_shifted_traffic_give_a_cheaper_version_that_takes_over(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path))
    rng, rows, log = random.Random(0), messages("train.csv"), tmp_path / "log"
    intents = rng.sample(sorted({intent for _, intent in rows}), 20)
    rng.shuffle(rows)
    old, new = ([row for row in rows if row[1] in own] for own in (intents[:14], intents[14:]))
    labelled, steady, shifted = old[:900], old[900:1200], rng.sample(old[1200:1500] + new[:500], 800)
    later = rng.sample([row for row in messages("test.csv") if row[1] in intents], 400)
    question = {"type": "choice", "instructions": INSTRUCTIONS, "criteria": dict.fromkeys(intents)}

    write_csv(tmp_path / "labelled.csv", ["text", "intent"], labelled)
    recipe = {
        "name": "bank",
        "sources": [
            {
                "files": "labelled.csv",
                "state": "text",
                "questions": {"intent": question | {"label": "intent"}},
            }
        ],
        "splits": {"validation": 0.1, "calibration": 0.15, "test": 0.02},
        "schema_first_from": 20,
        "costs": {"intent": {"error": 1}},
        "train": {"batch_size": 16, "lr": 0.001},
    }
    (tmp_path / "bank.yaml").write_text(yaml.safe_dump(recipe))
    assert result("run", tmp_path / "bank.yaml", "promote_to=champion")["promoted"]

    def decide(row):
        code, body, headers = call(url, {"model": "bank", "state": row[0], "questions": {"intent": question}})
        assert (code, headers["x-branchwise-logged"]) == (200, "true"), body
        return headers["x-typesafe-request-id"], body["answers"]["intent"]["x_action"], row[1], body["model"]

    def replay(rows):
        with ThreadPoolExecutor(4) as pool:
            decided = list(pool.map(decide, rows))
        sent.extend(decided)
        wait_for(lambda: metric(url, "logged_decisions_total", fate="written") == len(sent))
        return decided

    def tell(outcomes):
        assert call(url, {"outcomes": outcomes}, "/v1/outcomes")[:2] == (200, {"stored": len(outcomes)})

    def outcomes_of(decided):
        """A tenth never come. Of the rest, a third say only whether the action was right."""
        return [
            {"request_id": request_id, "question": "intent"}
            | (
                {"was_right": action == truth}
                if action in intents and rng.random() < 1 / 3
                else {"label": truth}
            )
            for request_id, action, truth, _ in rng.sample(decided, len(decided) * 9 // 10)
        ]

    (tmp_path / "keys").write_text(KEY)
    options = "--keys", tmp_path / "keys", "--decisions", log, "--explore", "intent=0.05"
    with endpoint(tmp_path, "models:/bank@champion", *options) as (url, _):
        sent = []
        outcomes = outcomes_of(replay(steady) + replay(shifted))
        mistaken = [
            own | {"label": intents[intents.index(own["label"]) - 1]}
            for own in outcomes[:50]
            if "label" in own
        ]
        for batch in (mistaken, outcomes[:700], outcomes[:100], mistaken):
            tell(batch)
        columns = ["request_id", "question", "label", "was_right"]
        late = write_csv(tmp_path / "late.csv", columns, ([*map(own.get, columns)] for own in outcomes[700:]))
        result("feedback", "add", log, late)

        report = result("feedback", "report", log, "--periods", 8)
        print("\nOutcomes:", report["outcomes"])
        assert report["outcomes"] == {
            "used": len(outcomes),
            "duplicate": 100 + len(mistaken),
            "replaced": len(mistaken),
            "unmatched": 0,
        }
        periods = report["questions"][0]["periods"]
        for own in periods:
            print({key: own[key] for key in ("decisions", "accuracy", "ece", "drift")})
        assert [bool(own["drift"]) for own in periods[:2] + periods[3:]] == [False] * 2 + [True] * 5

        records = result("feedback", "records", log, "--out", tmp_path / "records")
        with ThreadPoolExecutor(1) as pool:
            retraining, during = pool.submit(result, "run", records["recipe"]), []
            while not (retraining.done() and during[-1:] == ["bank/2"]):
                assert not retraining.done() or retraining.result()["promoted"], retraining.result()
                sent.append(decided := decide(rng.choice(steady)))
                during.append(decided[3])
                time.sleep(1)
        print("Requests while it retrained and took over, none failed:", len(during))
        assert status(url)["alerts"] == []

        time.sleep(1)
        since = datetime.now(UTC).replace(microsecond=0).isoformat()
        tell(told := outcomes_of(decided := replay(later)))
        assert {model for *_, model in decided} == {"bank/2"}
    assert sum(1 for file in DecisionLog.open(str(log)).files("decisions") for _ in read_lines(file)) == len(
        sent
    )

    (earlier,) = result("feedback", "estimate", log, "models:/bank/1", "--since", since)["questions"]
    print("The old version on later traffic, against the new one as logged:", earlier)
    assert earlier["intervals"]["difference"][0] > 0

    # One explored answer can sway that estimate, so measure the same thing with every label known.
    truths = {request_id: truth for request_id, _, truth, _ in decided}
    labels = ([own["request_id"], "intent", truths[own["request_id"]]] for own in told)
    result("feedback", "add", log, write_csv(tmp_path / "labels.csv", columns[:3], labels))
    (exact,) = result("feedback", "estimate", log, "models:/bank/1", "--since", since)["questions"]
    print("The same with every label:", exact)
    assert exact["decisions"] == len(told)
    assert exact["intervals"]["difference"][0] > 0
