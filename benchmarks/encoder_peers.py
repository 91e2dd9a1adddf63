"""The encoder benchmark's peers, each as a whole command. It runs in their own environment.

It prints one JSON object: the test accuracy or, for `speed`, the seconds that each line of input took.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

STRENGTHS = [1, 10, 100, 1000]
BATCH_SIZES = (32, 128)
SETFIT_STEPS = 300


def read(path: Path) -> tuple[list[str], list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def regression(backbone: str, train: Path, test: Path) -> list[str]:
    """A frozen encoder under a cross-validated regression. With no labels, the nearest intent's name."""
    encoder = SentenceTransformer(backbone)
    texts, labels = read(train)
    test_texts, test_labels = read(test)
    vectors = encoder.encode(test_texts, normalize_embeddings=True)
    if not texts:
        names = sorted(set(test_labels))
        anchors = encoder.encode([name.replace("_", " ") for name in names], normalize_embeddings=True)
        return [names[nearest] for nearest in (vectors @ anchors.T).argmax(1)]
    folds = min(3, *Counter(labels).values())
    model = LogisticRegressionCV(Cs=STRENGTHS, cv=folds, max_iter=1000, scoring="accuracy")
    return list(model.fit(encoder.encode(texts, normalize_embeddings=True), labels).predict(vectors))


def setfit(backbone: str, train: Path, test: Path, seed: int) -> list[str]:
    """SetFit with its defaults, but for a cap on steps. With no labels, its sentences made from the names."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    texts, labels = read(train)
    test_texts, test_labels = read(test)
    if not texts:
        labels = sorted(set(test_labels)) * 2
        texts = [f"This sentence is {label.replace('_', ' ')}" for label in labels]
    model = SetFitModel(SentenceTransformer(backbone), LogisticRegression())
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            output_dir=scratch,
            num_iterations=20,
            max_steps=SETFIT_STEPS,
            seed=seed,
            report_to="none",
            save_strategy="no",
            show_progress_bar=False,
        )
        Trainer(model, settings, Dataset.from_dict({"text": texts, "label": labels})).train()
    return list(model.predict(test_texts))


def speed(backbone: str, test: Path) -> None:
    """Times all the test rows whenever a line arrives, at the better of two batch sizes."""
    encoder = SentenceTransformer(backbone)
    texts, labels = read(test)
    model = LogisticRegression().fit(encoder.encode(texts[::10]), labels[::10])
    print("{}", flush=True)
    for _ in sys.stdin:
        times = []
        for size in BATCH_SIZES:
            started = time.perf_counter()
            model.predict_proba(encoder.encode(texts, batch_size=size, normalize_embeddings=True))
            times.append(time.perf_counter() - started)
        print(json.dumps({"seconds": min(times)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["regression", "setfit", "speed"])
    parser.add_argument("backbone")
    parser.add_argument("folder", type=Path, help="holds train.csv and test.csv")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train = arguments.folder / "train.csv"
    test = arguments.folder / "test.csv"
    if arguments.peer == "speed":
        speed(arguments.backbone, test)
        return
    if arguments.peer == "setfit":
        answers = setfit(arguments.backbone, train, test, arguments.seed)
    else:
        answers = regression(arguments.backbone, train, test)
    print(json.dumps({"accuracy": float(np.mean(np.array(answers) == np.array(read(test)[1])))}))


if __name__ == "__main__":
    main()
