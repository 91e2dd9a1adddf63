"""The whole feedback loop by its commands: Banking77, with six new intents arriving midway.

make bench-replay DATA=FOLDER, where the folder holds Banking77's train.csv and test.csv.
"""

import argparse
import csv
import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from branchwise.formats.decision_log import DecisionLog, read_lines
from calling import KEY, call, endpoint, metric, status, wait_for
from commands import branchwise

INSTRUCTIONS = "What does this bank customer's message ask about?"
KNOWN_INTENTS = 14
NEW_INTENTS = 6
COLUMNS = ["request_id", "question", "label", "was_right"]

Message = tuple[str, str]
"""Its text and its intent."""


class Answer(NamedTuple):
    request_id: str
    action: str
    truth: str
    model: str


def result(*arguments: Any) -> Any:
    return json.loads(branchwise(*arguments, "--json").stdout)


def write_csv(path: Path, header: list[str], rows: Any) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def train_champion(*arguments: Any) -> bool:
    """Returns whether the gate passed the new version. It becomes the champion either way."""
    run = result("run", *arguments, "promote_to=champion")
    if not run["promoted"]:
        result("models", "promote", run["model"], "--force", "--reason", "The replay goes on.")
    return bool(run["promoted"])


class Traffic:
    """An application that asks an endpoint, one request at a time, and later reports the outcomes."""

    def __init__(self, url: str, question: dict[str, Any], rng: random.Random) -> None:
        self._url = url
        self._question = question
        self._rng = rng
        self.answers: list[Answer] = []

    def ask(self, message: Message) -> Answer:
        text, intent = message
        code, body, headers = call(
            self._url, {"model": "bank", "state": text, "questions": {"intent": self._question}}
        )
        assert (code, headers["x-branchwise-logged"]) == (200, "true"), body
        action = body["answers"]["intent"]["x_action"]
        self.answers.append(Answer(headers["x-typesafe-request-id"], action, intent, body["model"]))
        return self.answers[-1]

    def ask_all(self, messages: list[Message]) -> list[Answer]:
        answers = list(map(self.ask, messages))
        wait_for(lambda: metric(self._url, "logged_decisions_total", fate="written") == len(self.answers))
        return answers

    def draw_outcomes(self, answers: list[Answer]) -> list[dict[str, Any]]:
        """A tenth never come. Of the rest, a third say only whether the action was right."""
        outcomes = []
        for answer in self._rng.sample(answers, len(answers) * 9 // 10):
            outcome: dict[str, Any] = {"request_id": answer.request_id, "question": "intent"}
            if self._rng.random() < 1 / 3 and answer.action in self._question["criteria"]:
                outcome["was_right"] = answer.action == answer.truth
            else:
                outcome["label"] = answer.truth
            outcomes.append(outcome)
        return outcomes

    def tell(self, outcomes: list[dict[str, Any]]) -> None:
        reply = call(self._url, {"outcomes": outcomes}, "/v1/outcomes")
        assert reply[:2] == (200, {"stored": len(outcomes)})


def replay(
    folder: Path, train: list[Message], test: list[Message], hundred: int = 100, **settings: Any
) -> dict[str, Any]:
    """Every draw is seeded. `hundred` scales the numbers of messages, and `settings` change the recipe."""
    rng = random.Random(0)
    intents = rng.sample(sorted({intent for _, intent in train}), KNOWN_INTENTS + NEW_INTENTS)
    train = rng.sample(train, len(train))
    old = [message for message in train if message[1] in intents[:KNOWN_INTENTS]]
    new = [message for message in train if message[1] in intents[KNOWN_INTENTS:]]
    steady = old[9 * hundred : 12 * hundred]
    shifted = rng.sample(old[12 * hundred : 15 * hundred] + new[: 5 * hundred], 8 * hundred)
    later = rng.sample([message for message in test if message[1] in intents], 4 * hundred)
    question = {"type": "choice", "instructions": INSTRUCTIONS, "criteria": dict.fromkeys(intents)}

    write_csv(folder / "labelled.csv", ["text", "intent"], old[: 9 * hundred])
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
    (folder / "bank.yaml").write_text(yaml.safe_dump(recipe | settings))
    figures: dict[str, Any] = {"first_passed": train_champion(folder / "bank.yaml")}

    log = folder / "log"
    (folder / "keys").write_text(KEY)
    options = ["--keys", folder / "keys", "--decisions", log, "--explore", "intent=0.05", "--explore-seed", 1]
    with endpoint(folder, "models:/bank@champion", *options) as (url, _):
        traffic = Traffic(url, question, rng)
        outcomes = traffic.draw_outcomes(traffic.ask_all(steady + shifted))
        # Some outcomes are first wrong, some come twice, and the last come late, in a file.
        mistaken = [
            outcome | {"label": intents[intents.index(outcome["label"]) - 1]}
            for outcome in outcomes[: hundred // 2]
            if "label" in outcome
        ]
        for batch in (mistaken, outcomes[: 7 * hundred], outcomes[:hundred], mistaken):
            traffic.tell(batch)
        late = ([*map(outcome.get, COLUMNS)] for outcome in outcomes[7 * hundred :])
        result("feedback", "add", log, write_csv(folder / "late.csv", COLUMNS, late))
        report = result("feedback", "report", log, "--periods", 8)
        figures["sent"] = {"outcomes": len(outcomes), "mistaken": len(mistaken), "repeated": hundred}
        figures["outcomes"] = report["outcomes"]
        figures["periods"] = [
            {key: period.get(key) for key in ("decisions", "accuracy", "ece", "drift")}
            for period in report["questions"][0]["periods"]
        ]

        records = result("feedback", "records", log, "--out", folder / "records")
        with ThreadPoolExecutor(1) as pool:
            retraining = pool.submit(train_champion, records["recipe"])
            before = len(traffic.answers)
            while traffic.ask(steady[0]).model != "bank/2":
                if retraining.done():
                    retraining.result()
                time.sleep(1)
        figures["second_passed"] = retraining.result()
        figures["requests_while_retraining"] = len(traffic.answers) - before
        figures["alerts"] = status(url)["alerts"]

        time.sleep(1)  # a request id has its time to the second
        since = datetime.now(UTC).replace(microsecond=0).isoformat()
        answers = traffic.ask_all(later)
        told = traffic.draw_outcomes(answers)
        traffic.tell(told)
        figures["later"] = {"models": sorted({answer.model for answer in answers}), "outcomes": len(told)}
    figures["requests"] = len(traffic.answers)
    figures["logged"] = sum(
        1 for file in DecisionLog.open(str(log)).files("decisions") for _ in read_lines(file)
    )

    estimate = ("feedback", "estimate", log, "models:/bank/1", "--since", since)
    (figures["old_version_estimated"],) = result(*estimate)["questions"]
    # One explored answer can sway that estimate, so the same is measured with every label known.
    truths = {answer.request_id: answer.truth for answer in answers}
    labels = ([outcome["request_id"], "intent", truths[outcome["request_id"]]] for outcome in told)
    result("feedback", "add", log, write_csv(folder / "labels.csv", COLUMNS[:3], labels))
    (figures["old_version_exactly"],) = result(*estimate)["questions"]
    return figures


def read_messages(path: Path) -> list[Message]:
    with path.open(newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BRANCHWISE_HOME"] = folder
        figures = replay(Path(folder), read_messages(data / "train.csv"), read_messages(data / "test.csv"))
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
