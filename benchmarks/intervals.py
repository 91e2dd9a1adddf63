"""A comparison's table, with 95% bootstrap intervals over groups of test records."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

RESAMPLES = 4000
TURNS = {"1-2": range(1, 3), "3-5": range(3, 6), "6-9": range(6, 10), "10+": range(10, 10_000)}


def interval(values: np.ndarray, groups: np.ndarray) -> tuple[float, float, float]:
    """The mean and its bounds. Given differences between two rows, it is a paired interval."""
    _, owners = np.unique(groups, return_inverse=True)
    sums = np.bincount(owners, values)
    counts = np.bincount(owners)
    drawn = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[drawn].sum(1) / counts[drawn].sum(1), [0.025, 0.975])
    return float(values.mean()), float(low), float(high)


def _column(row: dict[str, Any], name: str) -> np.ndarray:
    return np.array([answer[name] for answer in row["answers"]])


def _majority(golds: Sequence[Sequence[Any]]) -> float:
    """The commonest answer in these very records, by name or by position."""
    return max(max(Counter(column).values()) for column in zip(*golds, strict=True)) / len(golds)


def print_comparison(name: str, rows: Sequence[dict[str, Any]]) -> bool:
    """Returns whether it counts: its best row's interval lies above the majority answer."""
    first = rows[0]
    groups = _column(rows[0], "group")
    majority = _majority([answer["gold"] for answer in first["answers"]])

    def cell(values: np.ndarray, sign: str = "", select: Any = slice(None)) -> str:
        mean, low, high = interval(values[select], groups[select])
        return f"{mean:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"

    print(f"\n{name}: {len(groups)} answers, majority {majority:.3f}")
    print("| Row | Accuracy | less the first row's | NLL | less the first row's | Temperature | Minutes |")
    for row in rows:
        cells = []
        for metric in ("right", "nll"):
            own = _column(row, metric).astype(float)
            cells += [cell(own), "" if row is first else cell(own - _column(first, metric), "+")]
        print(
            "|", " | ".join([row["name"], *cells, f"{row['temperature']:.2f}", f"{row['minutes']:.0f}"]), "|"
        )

    if first["answers"][0]["turn"]:
        print("| Turns | Answers | Majority | Accuracy and NLL of each row |")
        for label, turns in TURNS.items():
            select = np.isin(_column(first, "turn"), turns)
            golds = [answer["gold"] for answer in first["answers"] if answer["turn"] in turns]
            cells = [
                f"{_column(r, 'right')[select].mean():.3f}, {cell(_column(r, 'nll'), '', select)}"
                for r in rows
            ]
            print("|", " | ".join([label, str(len(golds)), f"{_majority(golds):.3f}", *cells]), "|")

    best = max(interval(_column(row, "right").astype(float), groups) for row in rows)
    print("It counts." if best[1] > majority else "It does not count: no row beats the majority.", flush=True)
    return best[1] > majority
