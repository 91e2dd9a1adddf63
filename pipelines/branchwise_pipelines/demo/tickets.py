"""A generator of synthetic support tickets. No phrasing that decides a label occurs in two splits."""

import csv
import random
from collections.abc import Iterator
from pathlib import Path

import yaml

from branchwise.formats.dataset import Split

TICKETS: dict[Split, int] = {"train": 1024, "validation": 120, "calibration": 160, "test": 300}
# A list's phrasings go to these splits in turn.
_TURNS = (
    *("train", "test", "train", "calibration", "train", "train"),
    *("test", "train", "validation", "train", "calibration", "train"),
)
_QUESTIONS = ("team", "urgency", "call")


def phrasings(split: Split) -> dict[str, dict[str, list[str]]]:
    """Returns the sentences that `split` may use, by question and then by label."""
    phrases = yaml.safe_load(Path(__file__).with_name("phrases.yaml").read_text(encoding="utf-8"))
    return {
        question: {
            label: [
                sentence for index, sentence in enumerate(sentences) if _TURNS[index % len(_TURNS)] == split
            ]
            for label, sentences in phrases[question].items()
        }
        for question in _QUESTIONS
    }


def tickets(split: Split) -> Iterator[dict[str, str]]:
    generator = random.Random(split)
    sentences = phrasings(split)
    for _ in range(TICKETS[split]):
        labels = {question: generator.choice(list(sentences[question])) for question in _QUESTIONS}
        problem, *remarks = (
            generator.choice(sentences[question][labels[question]]) for question in _QUESTIONS
        )
        generator.shuffle(remarks)
        if labels["call"] == "no" and generator.random() < 0.3:
            remarks = [remark for remark in remarks if remark not in sentences["call"]["no"]]
        greeting = generator.choice(["", "", "Hi. ", "Hello, ", "Dear team, "])
        yield {"ticket": greeting + " ".join([problem, *remarks]), **labels}


def write_tickets(folder: Path) -> None:
    for split in TICKETS:
        with (folder / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["ticket", *_QUESTIONS])
            writer.writeheader()
            writer.writerows(tickets(split))
