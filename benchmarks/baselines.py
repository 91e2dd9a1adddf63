"""One of scikit-learn's regressions as a whole command, on stock libraries alone.

It reads a JSON file of training and test rows, and prints each question's accuracy and calibration error.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import StratifiedGroupKFold

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# As sentence-transformers runs it.
MAX_TOKENS = 256
BATCH_SIZE = 32
STRENGTHS = np.array([1, 10, 100, 1000])
FOLDS = 3
ECE_BINS = 10

States = list[dict[str, str]]


def as_text(state: dict[str, str]) -> str:
    return "\n".join(text if len(state) == 1 else f"{key}: {text}" for key, text in state.items())


def count_words(states: States, training: int) -> Any:
    texts = list(map(as_text, states))
    return TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit(texts[:training]).transform(texts)


def embed(states: States, _: int) -> np.ndarray:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    texts = list(map(as_text, states))
    order = np.argsort(list(map(len, texts)))
    vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
    for start in range(0, len(texts), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        batch = tokenizer(
            [texts[row] for row in rows],
            padding=True,
            truncation=True,
            max_length=MAX_TOKENS,
            return_tensors="pt",
        )
        with torch.inference_mode():
            sums = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
            vectors[rows] = torch.nn.functional.normalize(sums).numpy()
    return vectors


def read_columns(states: States, training: int) -> np.ndarray:
    """Returns standardised numbers and one-hot categories, scaled so that a row's length is about 1."""
    import pandas

    frame = pandas.DataFrame(states).replace("", np.nan)
    for name in frame:
        numbers = pandas.to_numeric(frame[name], errors="coerce")
        if numbers.count() == frame[name].count():
            frame[name] = ((numbers - numbers[:training].mean()) / numbers[:training].std()).fillna(0)
    return pandas.get_dummies(frame).to_numpy(float) / np.sqrt(len(frame.columns))


FEATURES = {"TF-IDF": count_words, "frozen encoder": embed, "columns": read_columns}


def measure_calibration(top: np.ndarray, right: np.ndarray) -> float:
    bins = np.minimum((top * ECE_BINS).astype(int), ECE_BINS - 1)
    return float(np.abs(np.bincount(bins, right - top)).sum() / len(top))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", choices=FEATURES)
    parser.add_argument(
        "rows", type=Path, help="holds `states`, `labels` by question, and `training`, a count"
    )
    arguments = parser.parse_args()
    rows = json.loads(arguments.rows.read_text())
    training = rows["training"]
    features = FEATURES[arguments.features](rows["states"], training)
    # Several raters may have judged one text, whose rows must then share a fold.
    groups = list(map(as_text, rows["states"][:training]))
    results = {}
    for question, listed in rows["labels"].items():
        labels = np.array(listed)
        folds = list(StratifiedGroupKFold(FOLDS).split(groups, labels[:training], groups))
        model = LogisticRegressionCV(Cs=STRENGTHS, cv=folds, max_iter=1000, scoring="accuracy")
        chances = model.fit(features[:training], labels[:training]).predict_proba(features[training:])
        right = model.classes_[chances.argmax(1)] == labels[training:]
        results[question] = {"accuracy": right.mean(), "ece": measure_calibration(chances.max(1), right)}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
