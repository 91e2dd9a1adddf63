"""Accuracy and calibration metrics over answered questions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

ECE_BINS = 10


@dataclass(frozen=True)
class Prediction:
    task: str
    question_id: str
    type: str
    logits: Tensor
    target: Tensor
    gold: int
    gold_name: str
    turn: int | None = None
    """Of a conversation: how many turns had been read."""


def reliability(confidence: np.ndarray, correct: np.ndarray) -> list[dict[str, float]]:
    """The non-empty bins of the top probability, which is not the wire format's `confidence`."""
    bins = np.minimum((confidence * ECE_BINS).astype(int), ECE_BINS - 1)
    return [
        {
            "from": number / ECE_BINS,
            "count": int((bins == number).sum()),
            "probability": float(confidence[bins == number].mean()),
            "accuracy": float(correct[bins == number].mean()),
        }
        for number in np.unique(bins).tolist()
    ]


def _majority_accuracy(predictions: Sequence[Prediction]) -> float:
    """The accuracy of always giving each question its commonest answer in these very records."""
    answers: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for prediction in predictions:
        answers[prediction.task, prediction.question_id][prediction.gold_name] += 1
    return sum(max(counts.values()) for counts in answers.values()) / len(predictions)


def metrics(predictions: Sequence[Prediction], temperature: float) -> dict[str, Any]:
    rows = []
    for prediction in predictions:
        log_p = (prediction.logits.double() / temperature).log_softmax(-1).numpy()
        p, target = np.exp(log_p), prediction.target.numpy()
        rows.append((p.max(), p.argmax() == prediction.gold, -(target @ log_p), np.square(p - target).sum()))
    confidence, correct, nll, brier = np.array(rows).T
    bins = reliability(confidence, correct)
    return {
        "questions": len(rows),
        "accuracy": float(correct.mean()),
        "majority": _majority_accuracy(predictions),
        "nll": float(nll.mean()),
        "brier": float(brier.mean()),
        "ece": sum(b["count"] * abs(b["accuracy"] - b["probability"]) for b in bins) / len(rows),
        "bins": bins,
    }


def evaluate(predictions: Sequence[Prediction], temperature: float) -> dict[str, Any]:
    """The metrics overall, then under `tasks` and `types` for each task and each question type.

    Conversations add `turns`.
    """

    def by(key: Callable[[Prediction], Any]) -> dict[str, Any]:
        groups = defaultdict(list)
        for prediction in predictions:
            if (name := key(prediction)) is not None:
                groups[name].append(prediction)
        return {str(name): metrics(group, temperature) for name, group in sorted(groups.items())}

    report = metrics(predictions, temperature) | {
        "tasks": by(lambda p: p.task),
        "types": by(lambda p: p.type),
    }
    return report | ({"turns": turns} if (turns := by(lambda p: p.turn)) else {})
