"""How often each kind of promise is broken, and what it costs, on Banking77 and a rare GoEmotions answer.

PYTHONPATH=tests/support .venv/bin/python benchmarks/promises.py FOLDER MODEL

FOLDER holds `banking77/` and `goemotions/`, and MODEL was trained on Banking77. The GoEmotions model is
trained here. A model answers its held-out rows once, and labels are drawn from those answers, so that a
threshold's true rate is known. A pair is the untrained encoder, escalating to the model.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from scipy.stats import binom

from branchwise import Decider
from branchwise.contract.promises import DEFAULT_CONFIDENCE, Promise, apply_promises
from branchwise.contract.records import select_questions
from branchwise.lifecycle.held_out import find_unused
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promises import tabulate_answers
from branchwise.lifecycle.records import load_records
from branchwise.loading.resolve import fetch_model
from branchwise.quality.promises import LabelledAnswers, fit_accuracy, fit_question, list_divisions
from branchwise_pipelines.ingest.labelled import labelled_data
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from commands import branchwise

DRAWS = 200
SIZES = (300, 1000, 3000)
# More than this would happen once in a hundred tries, if a promise were broken as often as it may be.
MAX_BROKEN = int(binom.ppf(0.99, DRAWS, 1 - DEFAULT_CONFIDENCE))
MIN_HANDLED = 0.78
INTENT = "card_arrival"
EMOTION = "gratitude"
# An emotion is rare if some rater finds it in this share of the training comments. Fewer prove no recall.
RARE = (0.05, 0.12)


def answer_once(uri: str, file: Path, name: str | None) -> tuple[LabelledAnswers, LabelledAnswers]:
    """Returns the model's answers to the rows that chose nothing of it, and the untrained encoder's."""
    model = fetch_model(uri)
    records = load_records(labelled_data(uri, str(file)), "test")
    records = select_questions(
        records, lambda record, question: not name or question is record.questions[name]
    )
    records = [
        pair for pair, is_unused in zip(records, find_unused(model, records), strict=True) if is_unused
    ]
    models = model, fetch_model(f"base:{SMALL_ENCODER}")
    own, small = (tabulate_answers(each, LocalPredictor().predict(each, records)) for each in models)
    return own, small


def try_question(target: Promise, everyone: LabelledAnswers, rows: np.ndarray) -> tuple[bool, bool, float]:
    """Returns whether it is met, whether it is then broken, and the share that is handled or flagged."""
    outcomes, p_NK, gold_N, is_doubted_N = everyone
    fitted = fit_question([target], LabelledAnswers(outcomes, p_NK[rows], gold_N[rows], is_doubted_N[rows]))
    actions_N = np.where(is_doubted_N, len(outcomes), apply_promises(fitted, outcomes, p_NK))
    is_handled_N = cases_N = share_N = actions_N < len(outcomes)
    if target.answer:
        cases_N = share_N = actions_N == outcomes.index(target.answer)
        if target.kind == "min_recall":
            cases_N, share_N = gold_N == outcomes.index(target.answer), share_N | ~is_handled_N
    failures = (cases_N & is_handled_N & (actions_N != gold_N)).sum()
    is_met = all(promise.status == "proven" for promise in fitted)
    return is_met, failures > target.allowed * cases_N.sum(), share_N.mean()


def try_pair(target: Promise, tiers: list[LabelledAnswers], rows: np.ndarray) -> tuple[bool, bool, float]:
    tops_N2 = np.stack([tier.p_NK.max(1) for tier in tiers], 1)
    is_wrong_N2 = np.stack([tier.p_NK.argmax(1) != tier.gold_N for tier in tiers], 1)
    fitted = fit_accuracy(target, list_divisions(tops_N2[rows], is_wrong_N2[rows], np.zeros(len(rows), bool)))
    if fitted.threshold is None:
        return False, False, 1.0
    is_escalated_N = tops_N2[:, 0] < fitted.threshold
    errors = np.where(is_escalated_N, is_wrong_N2[:, 1], is_wrong_N2[:, 0]).mean()
    return True, errors > target.allowed, is_escalated_N.mean()


def print_draws(name: str, uri: str, file: Path, targets: list[Promise]) -> dict[tuple[str, int], Any]:
    """Returns the means of `try_question`'s figures, by the kind of promise and the number of labels."""
    own, small = answer_once(uri, file, name if name == EMOTION else None)
    accuracy = (own.p_NK.argmax(1) == own.gold_N).mean()
    print(
        f"\n{name}: {len(own.gold_N):,} rows, accuracy {accuracy:.3f}, {own.is_doubted_N.mean():.1%} doubted"
    )
    print(f"| Promise | Labels | Met, of {DRAWS} | Broken, of at most {MAX_BROKEN} | Mean share |")
    shares = {"error_rate": "handled", "accuracy": "escalated"}
    means = {}
    for target in targets:
        for size in SIZES:
            draws = (
                np.random.default_rng(seed).integers(len(own.gold_N), size=size) for seed in range(DRAWS)
            )
            is_pair = target.kind == "accuracy"
            tries = [
                try_pair(target, [small, own], rows) if is_pair else try_question(target, own, rows)
                for rows in draws
            ]
            met, broken, share = means[target.kind, size] = np.mean(tries, 0)
            cells = (
                f"{met * DRAWS:.0f} | {broken * DRAWS:.0f} | {share:.1%} {shares.get(target.kind, 'flagged')}"
            )
            print(f"| {target.spell()} | {size:,} | {cells} |", flush=True)
    return means


def train_detector(data: Path, folder: Path) -> tuple[str, list[str]]:
    """Writes one row for each comment, which is a yes if any rater said so, and trains on a third of them."""
    tables = {}
    for split in ("train", "test"):
        ratings = pd.read_csv(data / "goemotions" / f"{split}.csv")
        tables[split] = (
            ratings.drop(columns=["rater_id", "example_very_unclear"]).groupby("text", as_index=False).max()
        )
        tables[split].to_csv(folder / f"{split}.csv", index=False)
    taught = tables["train"].sample(frac=1 / 3, random_state=0)
    taught.to_csv(folder / "taught.csv", index=False)
    tables["train"].drop(taught.index).to_csv(folder / "held-out.csv", index=False)
    pd.concat(tables.values()).to_csv(folder / "all.csv", index=False)
    shares = tables["train"].drop(columns="text").mean()
    rare = list(shares[shares.between(*RARE)].index)
    questions = {
        name: {"type": "noul", "instructions": f"Does it express {name}?", "label": name} for name in rare
    }
    source = {"files": "taught.csv", "state": "text", "questions": questions}
    splits = {"validation": 0, "calibration": 0, "test": 0, "cross_validate": True}
    recipe = {
        "version": 1,
        "name": "emotions",
        "baseline": None,
        "backbone": SMALL_ENCODER,
        "sources": [source],
        "splits": splits,
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return json.loads(branchwise("run", folder / "recipe.yaml", "--json").stdout)["model"], rare


def check_recall(model: str, rare: list[str], folder: Path) -> bool:
    """Returns whether the recall holds over all the rare emotions. One alone has too few cases to tell."""
    flags = [f"--min-recall={name}=true:0.9" for name in rare]
    result = json.loads(branchwise("thresholds", model, folder / "held-out.csv", *flags, "--json").stdout)
    test = pd.read_csv(folder / "test.csv")
    responses = Decider.load(result["model"]).decide_many(
        [{"state": text, "x_ask": "all"} for text in test.text]
    )
    print("\n| --min-recall 0.9 | Status | Cases | Said to flag | Of the test file: flagged | caught |")
    every = []
    for promise in result["promises"]:
        name = promise["question"]
        is_flagged = np.array([response["answers"][name]["x_action"] != "false" for response in responses])
        every += list(caught := is_flagged[test[name] == 1])
        shares = f"{promise['flagged']:.1%} | {is_flagged.mean():.1%} | {caught.sum()} of {len(caught)}"
        print(f"| {name} | {promise['status']} | {promise['cases']} | {shares} |")
    print(f"Together it catches {sum(every)} of {len(every)}.")
    return all(promise["status"] == "proven" for promise in result["promises"]) and np.mean(every) >= 0.9


def list_targets(answer: str, error_rate: float, precision: float, accuracy: float) -> list[Promise]:
    return [
        Promise(kind="error_rate", rate=error_rate),
        Promise(kind="min_recall", answer=answer, rate=0.9),
        Promise(kind="min_precision", answer=answer, rate=precision),
        Promise(kind="accuracy", rate=accuracy),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    options = parser.parse_args()
    test = options.folder / "banking77" / "test.csv"
    tables = [print_draws("Banking77", options.model, test, list_targets(INTENT, 0.02, 0.8, 0.88))]
    checks = {
        f"{MIN_HANDLED:.0%} handled at 2% errors from 1,000 labels": tables[0]["error_rate", 1000][2]
        >= MIN_HANDLED
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model, rare = train_detector(options.folder, folder)
        tables.append(print_draws(EMOTION, model, folder / "all.csv", list_targets("true", 0.05, 0.5, 0.9)))
        checks["The recall holds on the test file"] = check_recall(model, rare, folder)
    worst = max(round(broken * DRAWS) for table in tables for _, broken, _ in table.values())
    checks["None is broken more often than its confidence allows"] = worst <= MAX_BROKEN
    for name, is_met in checks.items():
        print(f"{name}: {'met' if is_met else 'MISSED'}")
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
