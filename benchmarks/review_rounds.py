"""Banking77 from no labels: the rows that `review` picks, against rows picked at random."""

import csv
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import yaml

from branchwise import Decider
from branchwise.cluster import session
from branchwise.loading.resolve import fetch_model
from branchwise.storage.location import Location
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from endpoints import row

GOAL = 0.85
ROUND = 150
MAX_LABELS = 1500
SEEDS = (0, 1, 2)

Rows = list[dict[str, str]]


def read_rows(file: Path) -> Rows:
    with file.open(newline="", encoding="utf-8-sig") as text:
        return list(csv.DictReader(text))


def write_rows(file: Path, rows: Rows) -> None:
    with file.open("w", newline="", encoding="utf-8") as text:
        writer = csv.DictWriter(text, rows[0])
        writer.writeheader()
        writer.writerows(rows)


class Labelling:
    """A pile of messages, and a script that knows their labels."""

    def __init__(self, data: Path, scratch: Path) -> None:
        self._scratch = scratch
        self._test = read_rows(data / "test.csv")
        tested = {" ".join(each["text"].casefold().split()) for each in self._test}
        rows = [
            each
            for each in read_rows(data / "train.csv")
            if " ".join(each["text"].casefold().split()) not in tested
        ]
        self._truth = {each["text"].strip(): each["category"] for each in rows}
        write_rows(scratch / "pile.csv", [{"text": text} for text in self._truth])

    def _recipe(self, file: str, sheets: Sequence[str] = (), **answers: str) -> Recipe:
        question = {
            "type": "choice",
            "instructions": "What does this bank customer's message ask about?",
            "criteria": sorted(set(self._truth.values())),
        }
        recipe = {
            "name": "rounds",
            "backbone": SMALL_ENCODER,
            "sources": [{"files": file, "state": "text", "questions": {"intent": question | answers}}],
            "splits": {"validation": 0, "calibration": 0, "test": 0},
            "reviewed": list(sheets),
        }
        (self._scratch / "rounds.yaml").write_text(yaml.safe_dump(recipe))
        return load_recipe(self._scratch / "rounds.yaml")

    def _trained(self, recipe: Recipe) -> tuple[str, float]:
        from branchwise_pipelines.run import train_recipe

        model = train_recipe(recipe).checkpoint
        responses = Decider.load(model).decide_many(
            [{"state": each["text"], "x_ask": "all"} for each in self._test]
        )
        answers = (response["answers"]["intent"]["choice"] for response in responses)
        return model, fmean(
            answer == each["category"] for answer, each in zip(answers, self._test, strict=True)
        )

    def by_review(self, seed: int) -> Iterator[float]:
        from branchwise_pipelines.review.job import ReviewSettings, review
        from branchwise_pipelines.review.rows import read_rows as rows_to_review

        model = f"base:{SMALL_ENCODER}"
        records = rows_to_review(model, str(self._scratch / "pile.csv"), (), None, self._recipe("pile.csv"))
        sheets: list[str] = []
        while True:
            sheet = self._scratch / f"sheet-{seed}-{len(sheets)}.csv"
            settings = ReviewSettings(ROUND, random_share=0, pool=len(records), seed=seed)
            review(fetch_model(model), records, set(), Location.at(sheet), settings)
            filled = [
                each | {"intent": self._truth[each["text"].removeprefix("'")]} for each in read_rows(sheet)
            ]
            assert len(filled) == ROUND
            write_rows(sheet, filled)
            sheets.append(sheet.name)
            model, accuracy = self._trained(self._recipe("pile.csv", sheets))
            yield accuracy

    def at_random(self, seed: int) -> Iterator[float]:
        texts = random.Random(seed).sample(list(self._truth), MAX_LABELS)
        for count in range(ROUND, MAX_LABELS + 1, ROUND):
            write_rows(
                self._scratch / "drawn.csv",
                [{"text": text, "intent": self._truth[text]} for text in texts[:count]],
            )
            yield self._trained(self._recipe("drawn.csv", label="intent"))[1]


def _until_the_goal(accuracies: Iterator[float]) -> list[float]:
    curve = []
    while not curve or (curve[-1] < GOAL and ROUND * len(curve) < MAX_LABELS):
        curve.append(next(accuracies))
    return curve


def _labels_needed(curve: Sequence[float]) -> float:
    """Returns where the curve crosses the goal, on a line between its last two rounds."""
    if curve[-1] < GOAL:
        return float("inf")
    return ROUND * float(np.interp(GOAL, curve[-2:], range(1, len(curve) + 1)[-2:]))


def _plot(curves: Mapping[str, list[list[float]]], file: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for (name, by_seed), colour in zip(curves.items(), ("#2160b4", "#c26a1b"), strict=True):
        for seed, curve in enumerate(by_seed):
            labels = ROUND * np.arange(1, len(curve) + 1)
            axes.plot(labels, curve, ".-", color=colour, linewidth=1, label=None if seed else name)
    axes.axhline(GOAL, color="grey", linestyle="--", linewidth=1)
    axes.set(xlabel="Labels", ylabel="Accuracy on the test rows", title="Banking77, a line for each seed")
    axes.legend(loc="lower right")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def compare(data: Path, scratch: Path, plot: Path) -> bool:
    labelling = Labelling(data, scratch)
    ways = {"Picked by review": labelling.by_review, "Picked at random": labelling.at_random}
    curves: dict[str, list[list[float]]] = {name: [] for name in ways}
    with session.connected():
        for seed in SEEDS:
            for name, way in ways.items():
                curves[name].append(_until_the_goal(way(seed)))
                print(f"{name}, seed {seed}:", *(f"{each:.3f}" for each in curves[name][-1]), flush=True)
    _plot(curves, plot)
    picked, drawn = (fmean(map(_labels_needed, by_seed)) for by_seed in curves.values())
    return row(
        f"Labels to reach {GOAL}", f"{picked:.0f}, against {drawn:.0f} at random", "fewer", picked < drawn
    )
