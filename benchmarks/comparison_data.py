"""The data that `make compare` makes for itself: a puzzle of numbers, and a log of a model's decisions."""

import json
import random
from itertools import combinations
from pathlib import Path

from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.contract.records import Feedback
from branchwise.lifecycle import predictor
from branchwise.lifecycle.records import load_records
from branchwise.loading.resolve import fetch_model
from branchwise.quality.calibration import probabilities

LOGGED_DECISIONS = 1536
# For each split: how many sets of numbers it has to itself, and under how many states each is asked.
NUMBER_SPLITS = {"test": (200, 2), "calibration": (50, 2), "validation": (50, 2), "train": (540, 4)}


def write_numbers(folder: Path) -> None:
    """Three numbers lie close together anywhere from 1 to 30, so one alone says little."""
    rng = random.Random(0)
    sets = [numbers for numbers in combinations(range(1, 31), 3) if numbers[2] - numbers[0] < 10]
    rng.shuffle(sets)
    for offset, (split, (count, repeats)) in enumerate(NUMBER_SPLITS.items()):
        with (folder / f"numbers-{split}.jsonl").open("w") as file:
            for numbers in [sets.pop() for _ in range(count)] * repeats:
                question = {
                    "type": "choice",
                    "instructions": "Pick the number nearest the mean.",
                    "criteria": dict.fromkeys(map(str, rng.sample(numbers, 3))),
                    "label": str(min(numbers, key=lambda number: abs(3 * number - sum(numbers)))),
                }
                state = f"Round {10 + 4 * rng.randrange(12) + offset}."
                record = {"state": state, "questions": {"nearest": question}, "group": str(numbers)}
                print(json.dumps(record), file=file)


def write_log(checkpoint: Path, dataset: Path, temperature: float, folder: Path) -> None:
    """The model draws an answer to training rows that it never met, and learns only whether it was right."""
    rng = random.Random(0)
    seen = Checkpoint(checkpoint).trained_states()
    unseen = [row for row in load_records(dataset, "train") if row[1].state_hash() not in seen]
    rows = rng.sample(unseen, LOGGED_DECISIONS)
    predictions = predictor.LocalPredictor().predict(fetch_model(checkpoint), rows)
    logged = []
    confirmed = []
    for (_, record), prediction in zip(rows, predictions, strict=True):
        (question,) = record.questions.values()
        chances = probabilities(prediction.logits, temperature).tolist()
        (action,) = rng.choices(range(len(chances)), chances)
        is_right = action == prediction.gold
        question.label = None
        question.feedback = Feedback(
            action=question.outcomes[action], outcome=is_right, propensity=chances[action]
        )
        logged.append(record.as_json())
        confirmed += logged[-1:] * is_right
    (folder / "confirmed.jsonl").write_text("\n".join(confirmed))
    (folder / "logged.jsonl").write_text("\n".join(logged))
