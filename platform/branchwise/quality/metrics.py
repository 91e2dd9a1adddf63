"""Accuracy and calibration, overall and in every breakdown, with intervals and baselines.

Shapes: N questions, B resamples.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from branchwise.contract.hashing import content_key
from branchwise.contract.json import as_text
from branchwise.formats.manifest import Calibration
from branchwise.quality.bootstrap import highest_rate, intervals
from branchwise.quality.predictions import Prediction
from branchwise.quality.results import Metrics

ECE_BINS = 10
CONFIDENT = 0.9
DEFAULT_ERROR_RATE = 0.05
MAX_QUESTIONS = 50
OTHER_QUESTIONS = "(other questions)"
_LENGTHS = (0, 100, 300, 1_000, 3_000, 10_000, 30_000)

_MEASURED = (
    "top",
    "accuracy",
    "chance_right",
    "nll",
    "brier",
    "rps",
    "mean_error",
    "yes",
    "first_option",
    "letter_logits",
)
_NUMBERED = ("gold_position", "group", "asked", "gold", "answer")
_COLUMNS = np.dtype([*((name, float) for name in _MEASURED), *((name, int) for name in _NUMBERED)])

PartKey = tuple[Any, str]
"""One part of a breakdown: its place among the others, and its name."""


def same_questions(predictions: Sequence[Prediction]) -> list[tuple[str, ...]]:
    """Keys each prediction's question by its id or its content, whichever recurs more, or else its type."""
    keys = []
    for prediction in predictions:
        task = prediction.record.task
        content = str(hash(content_key(prediction.question)))
        keys.append(((task, "id", prediction.question_id), (task, "content", content)))
    counts = Counter(key for pair in keys for key in pair)
    best = (max(pair, key=counts.__getitem__) for pair in keys)
    return [
        key if counts[key] > 1 else (prediction.record.task, "type", prediction.type)
        for prediction, key in zip(predictions, best, strict=True)
    ]


def tabulate(predictions: Sequence[Prediction], calibration: Calibration) -> np.ndarray:
    """Returns a row for each question, with NaN where a measure is not for its type."""
    rows = []
    ids: dict[tuple[str, ...], int] = {}
    for prediction, asked in zip(predictions, same_questions(predictions), strict=True):
        log_p = prediction.log_probabilities(calibration)
        target = prediction.target.numpy()
        p = np.exp(log_p)
        gold, answer = prediction.gold, int(log_p.argmax())
        outcomes = prediction.question.outcomes
        is_score = prediction.type == "score"
        letter = prediction.letter_is_right
        classes = (asked, (*asked, outcomes[gold]), (*asked, outcomes[answer]))
        rows.append(
            (
                p.max(),
                answer == gold,
                # A student that matches a hesitant teacher is calibrated, however often the two agree.
                target[answer] if prediction.question.taught_by else answer == gold,
                -(target @ log_p),
                np.square(p - target).sum(),
                np.square(np.cumsum(p - target)).sum() / max(1, len(p) - 1) if is_score else math.nan,
                abs(p @ np.arange(len(p)) - gold) if is_score else math.nan,
                p[1] if prediction.type == "noul" else math.nan,
                gold == 0,
                math.nan if letter is None else letter,
                gold,
                prediction.group,
                *(ids.setdefault(key, len(ids)) for key in classes),
            )
        )
    return np.array(rows, _COLUMNS)


def _column(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(float))


def average(values_N: np.ndarray, weights_NB: Tensor) -> Tensor:
    return (_column(values_N).nan_to_num() @ weights_NB) / (_column(~np.isnan(values_N)) @ weights_NB)


def bootstrap_mean(values_N: np.ndarray, groups_N: np.ndarray, tail: float = 0.025) -> list[float] | None:
    """Returns the interval of the values' mean, or None if they are all of one group."""
    return intervals(lambda weights: {"mean": average(values_N, weights)}, groups_N, tail).get("mean")


def _sum_by_key(keys_N: np.ndarray, weights_NB: Tensor, *values_N: np.ndarray) -> list[Tensor]:
    """Returns the weight under each key in rising order, then the weighted sum of each of the values."""
    keys, slots_N = np.unique(keys_N, return_inverse=True)
    terms = (weights_NB, *(weights_NB * _column(values)[:, None] for values in values_N))
    blank = weights_NB.new_zeros(len(keys), weights_NB.shape[1])
    return [blank.index_add(0, torch.from_numpy(slots_N), term) for term in terms]


def confidence_bins(top_N: np.ndarray) -> np.ndarray:
    return np.minimum((top_N * ECE_BINS).astype(int), ECE_BINS - 1)


def calibration_error(top_N: np.ndarray, right_N: np.ndarray, weights_NB: Tensor) -> Tensor:
    _, gaps = _sum_by_key(confidence_bins(top_N), weights_NB, right_N - top_N)
    return gaps.abs().sum(0) / weights_NB.sum(0)


def _macro_f1(table: np.ndarray, weights_NB: Tensor) -> Tensor:
    classes = np.concatenate([table["gold"], table["answer"]])
    right = np.tile(table["accuracy"], 2)
    met, hits = _sum_by_key(classes, weights_NB.repeat(2, 1), right)
    return (hits / met).nanmean(0)


def _auroc(table: np.ndarray, weights_NB: Tensor) -> Tensor:
    nouls = ~np.isnan(table["yes"])
    # A noul's first outcome is "false".
    met, negatives = _sum_by_key(table["yes"][nouls], weights_NB[nouls], table["first_option"][nouls])
    positives = met - negatives
    return (positives * (negatives.cumsum(0) - negatives / 2)).sum(0) / (positives.sum(0) * negatives.sum(0))


def risk_and_coverage(table: np.ndarray, weights_NB: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the error rate and the share automated as the threshold falls. Ties go together."""
    met, wrong = _sum_by_key(-table["top"], weights_NB, 1 - table["accuracy"])
    met = met.cumsum(0)
    wrong = wrong.cumsum(0)
    return wrong / met, met / met[-1]


def _statistics(table: np.ndarray, error_rate: float, weights_NB: Tensor) -> dict[str, Tensor]:
    averaged = ("accuracy", "nll", "brier", "rps", "mean_error", "first_option", "letter_logits")
    risk, coverage = risk_and_coverage(table, weights_NB)
    return {name: average(table[name], weights_NB) for name in averaged} | {
        "macro_f1": _macro_f1(table, weights_NB),
        "ece": calibration_error(table["top"], table["chance_right"], weights_NB),
        "auroc": _auroc(table, weights_NB),
        "confident_errors": average((table["top"] >= CONFIDENT) * (1 - table["accuracy"]), weights_NB),
        "automatable": (coverage * (risk <= error_rate + 1e-12)).amax(0),
    }


def mark_majority(table: np.ndarray) -> np.ndarray:
    """Returns whether each row is right if each question always gets its commonest answer in these very rows.

    By name or by position, whichever does better: where each row has its own options, no name recurs.
    """
    right_N = np.zeros(len(table), bool)
    order_N = np.argsort(table["asked"])
    for rows in np.split(order_N, np.flatnonzero(np.diff(table["asked"][order_N])) + 1):
        labels = (table[column][rows] for column in ("gold", "gold_position"))
        right_N[rows] = max((each == np.bincount(each).argmax() for each in labels), key=np.count_nonzero)
    return right_N


def summarise(table: np.ndarray, error_rate: float = DEFAULT_ERROR_RATE) -> Metrics:
    """Returns the table's metrics and intervals. One with no meaning for these questions is left out."""
    statistics = partial(_statistics, table, error_rate)
    bins = confidence_bins(table["top"])
    values = statistics(torch.ones(len(table), 1, dtype=torch.float64))
    bounds = intervals(statistics, table["group"])
    # With no error to resample, or nothing else, the bootstrap would claim to be certain.
    doubt = highest_rate(0, len(np.unique(table["group"])))
    if "accuracy" in bounds and len(np.unique(table["accuracy"])) == 1:
        bounds["accuracy"] = [1 - doubt, 1.0] if table["accuracy"].all() else [0.0, doubt]
    return Metrics(
        questions=len(table),
        **{name: float(value) for name, value in values.items() if value.isfinite()},
        majority=float(mark_majority(table).mean()),
        letter_questions=int((~np.isnan(table["letter_logits"])).sum()),
        intervals=bounds,
        bins=[
            {
                "from": number / ECE_BINS,
                "count": int((bins == number).sum()),
                "probability": float(table["top"][bins == number].mean()),
                "accuracy": float(table["chance_right"][bins == number].mean()),
            }
            for number in np.unique(bins).tolist()
        ],
    )


def _length(prediction: Prediction) -> list[PartKey]:
    upper = bisect_right(_LENGTHS, len(as_text(prediction.state)))
    end = f"-{_LENGTHS[upper] - 1}" if upper < len(_LENGTHS) else "+"
    return [(upper, f"{_LENGTHS[upper - 1]}{end}")]


def _slices(prediction: Prediction) -> list[PartKey]:
    slices = prediction.record.slices or []
    names = [f"{key}={value}" for key, value in slices.items()] if isinstance(slices, dict) else set(slices)
    return [(0, name) for name in names]


BREAKDOWNS: dict[str, Callable[[Prediction], Iterable[PartKey]]] = {
    "tasks": lambda prediction: [(0, prediction.record.task)],
    "types": lambda prediction: [(0, prediction.type)],
    "option_counts": lambda prediction: [(len(prediction.logits), str(len(prediction.logits)))],
    "state_lengths": _length,
    "slices": _slices,
    "turns": lambda prediction: [(prediction.turn, str(prediction.turn))] if prediction.turn else [],
}


def group_rows(breakdown: str, predictions: Sequence[Prediction]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, prediction in enumerate(predictions):
        for key in BREAKDOWNS[breakdown](prediction):
            rows[key].append(row)
    return {name: numbers for (_, name), numbers in sorted(rows.items())}


def rows_by_question(
    predictions: Sequence[Prediction], max_questions: int | None = MAX_QUESTIONS, min_cases: int = 1
) -> dict[str, list[int]]:
    """Groups by question id, led by its task where tasks share an id. Past the limits, the rarest are one."""
    asked = [(prediction.record.task, prediction.question_id) for prediction in predictions]
    counts = Counter(asked)
    tasks_of_id = Counter(question_id for _, question_id in counts)
    names = {
        (task, question_id): question_id if tasks_of_id[question_id] == 1 else f"{task}: {question_id}"
        for (task, question_id), count in counts.most_common(max_questions)
        if count >= min_cases
    }
    rows = defaultdict(list)
    for row, key in enumerate(asked):
        rows[names.get(key, OTHER_QUESTIONS)].append(row)
    return dict(sorted(rows.items(), key=lambda pair: pair[0] == OTHER_QUESTIONS))


def measure(
    predictions: Sequence[Prediction], calibration: Calibration, error_rate: float = DEFAULT_ERROR_RATE
) -> dict[str, Any]:
    """Returns the metrics overall, and then under the name of each breakdown that these questions have."""
    table = tabulate(predictions, calibration)
    overall = summarise(table, error_rate)
    breakdowns = {
        breakdown: {
            name: overall if len(rows) == len(table) else summarise(table[rows], error_rate)
            for name, rows in group_rows(breakdown, predictions).items()
        }
        for breakdown in BREAKDOWNS
    }
    present = {breakdown: parts for breakdown, parts in breakdowns.items() if parts}
    return {**overall.model_dump(exclude_unset=True), "error_rate": error_rate, **present}
