"""The traffic and the two teachers of `make bench-learn`."""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from branchwise import Decider
from stored_teacher import Answers, store_answers

LARGE_ENCODER = "sentence-transformers/all-mpnet-base-v2"
CHAT = "chat:HuggingFaceTB/SmolLM2-1.7B-Instruct"
REQUESTS = 10_000
THREE_QUESTIONS = {
    "card": {"type": "noul", "instructions": "Is this about a card?"},
    "problem": {"type": "noul", "instructions": "Has something gone wrong?"},
    "worry": {
        "type": "score",
        "instructions": "How does the customer feel?",
        "criteria": ["upset", "neutral", "happy"],
    },
}


class Workload(NamedTuple):
    questions: dict[str, Any]
    states: list[str]
    later_states: list[str]
    """Others, for timing once the student has taken over."""
    file: Path
    answers: Answers


def read_rows(data: Path, split: str) -> list[dict[str, str]]:
    with (data / "banking77" / f"{split}.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    return rows


def banking(data: Path, cache: Path) -> Workload:
    """The teacher learns from the smaller file, so that all the traffic is new to it."""
    traffic, lessons = read_rows(data, "train"), read_rows(data, "test")
    options = dict.fromkeys(sorted({row["category"] for row in lessons}))
    question = {"type": "choice", "instructions": "What does this message ask about?", "criteria": options}

    def train() -> Decider:
        source = {
            "files": str(data / "banking77" / "test.csv"),
            "state": "text",
            "questions": {"intent": question | {"label": "category"}},
        }
        splits = {"validation": 0, "calibration": 0, "test": 0, "cross_validate": True}
        recipe = {
            "name": "teacher",
            "backbone": LARGE_ENCODER,
            "sources": [source],
            "splits": splits,
            "baseline": None,
        }
        with tempfile.TemporaryDirectory() as home:
            Path(home, "recipe.yaml").write_text(json.dumps(recipe))
            command = [sys.executable, "-m", "branchwise_cli", "run", f"{home}/recipe.yaml", "--json"]
            printed = subprocess.check_output(command, env=os.environ | {"BRANCHWISE_HOME": f"{home}/home"})
            return Decider.load(json.loads(printed)["checkpoint"])

    states, later = ([row["text"] for row in rows] for rows in (traffic[:REQUESTS], lessons))
    file, questions = cache / "banking77.jsonl", {"intent": question}
    return Workload(questions, states, later, file, store_answers(file, states + later, questions, train))


def three_questions(data: Path, cache: Path, count: int) -> Workload:
    states, file = [row["text"] for row in read_rows(data, "train")[:count]], cache / "three-questions.jsonl"
    answers = store_answers(file, states, THREE_QUESTIONS, lambda: Decider.load(CHAT, precision="int8"))
    return Workload(THREE_QUESTIONS, states, [], file, answers)
