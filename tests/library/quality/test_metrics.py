import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import calibration, metrics
from transformers import AutoModelForCausalLM

from answers import predicted
from branchwise.artifacts.backbones import describe_backbone, load_network
from branchwise.formats.manifest import UNCALIBRATED, Calibration
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import Compute
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise.model.tree.letters import LetterRenderer
from branchwise.model.tree.reference import flatten
from branchwise.quality import letters
from branchwise.quality.metrics import measure


def drawn(kind, count, seed, rows=400):
    """Rounded, so that there are ties."""
    rng = np.random.default_rng(seed)
    logits, gold = rng.normal(size=(rows, count)), rng.integers(count, size=rows)
    logits[range(rows), gold] += 1.5
    logits = logits.round(1) - logits.round(1)[:, :1] * (kind == "noul")
    logits = logits.round(1) + 0.013 * np.arange(count)
    predictions = [
        predicted(kind, own, y, f"state {n}") for n, (own, y) in enumerate(zip(logits, gold, strict=True))
    ]
    return measure(predictions, UNCALIBRATED), torch.tensor(logits).softmax(-1).numpy(), gold


@pytest.mark.parametrize(("kind", "count"), [("noul", 2), ("choice", 6), ("score", 4)])
def test_metrics_agree_with_scikit_learn_and_scipy(kind, count):
    found, p, gold = drawn(kind, count, seed=count)
    right = p.argmax(1) == gold
    expected = {
        "accuracy": metrics.accuracy_score(gold, p.argmax(1)),
        "macro_f1": metrics.f1_score(gold, p.argmax(1), average="macro"),
        "nll": metrics.log_loss(gold, p),
        "brier": metrics.brier_score_loss(gold, p, scale_by_half=False),
        "majority": stats.mode(gold).count / len(gold),
        "first_option": np.mean(gold == 0),
    }
    if kind == "noul":
        expected["auroc"] = metrics.roc_auc_score(gold, p[:, 1])
    if kind == "score":
        levels = range(count)
        expected["mean_error"] = metrics.mean_absolute_error(gold, p @ levels)
        energies = [stats.energy_distance(levels, [y], own) ** 2 / 2 for own, y in zip(p, gold, strict=True)]
        expected["rps"] = np.mean(energies) / (count - 1)
    precision, recall, _ = metrics.precision_recall_curve(right, p.max(1), drop_intermediate=False)
    expected["automatable"] = max((recall * right.mean() / precision)[precision >= 0.95])
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert {"auroc", "rps", "mean_error"} & set(found) == {"auroc", "rps", "mean_error"} & set(expected)

    accuracies, probabilities = calibration.calibration_curve(right, p.max(1), n_bins=10)
    assert [own["accuracy"] for own in found["bins"]] == pytest.approx(accuracies)
    assert [own["probability"] for own in found["bins"]] == pytest.approx(probabilities)
    interval = stats.bootstrap([right], np.mean, method="percentile", rng=0).confidence_interval
    assert found["intervals"]["accuracy"] == pytest.approx(interval, abs=0.008)


def test_metrics_by_hand():
    def answer(task, p_true, gold, **extras):
        return predicted("noul", 2 * np.log([1 - p_true, p_true]), gold, task=task, **extras)

    rows = [
        answer("a", 0.95, 1, slices={"tier": "gold"}),
        answer("a", 0.95, 0),
        answer("b", 0.35, 0, state="x" * 300),
    ]
    found = measure(rows, Calibration(temperature=5, questions=1, finer={"noul": 2}))
    expected = {
        "accuracy": 2 / 3,
        "majority": 2 / 3,
        "nll": -(math.log(0.95) + math.log(0.05) + math.log(0.65)) / 3,
        "ece": (2 * 0.45 + 0.35) / 3,
        "confident_errors": 1 / 3,
        "automatable": 0,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert [(b["from"], b["count"]) for b in found["bins"]] == [(0.6, 1), (0.9, 2)]
    cuts = ("tasks", "option_counts", "state_lengths", "slices")
    assert [{name: part.accuracy for name, part in found[cut].items()} for cut in cuts] == [
        {"a": 0.5, "b": 1},
        {"2": 2 / 3},
        {"0-99": 0.5, "300-999": 1},
        {"tier=gold": 1},
    ]


def test_one_question_under_many_ids_has_one_majority_answer():
    rows = [predicted("noul", [0.0, 1], n % 4 == 0, str(n)) for n in range(8)]
    for number, row in enumerate(rows):
        row.question_id, row.record.questions = str(number), {str(number): row.question}
    assert measure(rows, UNCALIBRATED)["majority"] == 0.75


def test_where_each_row_has_its_own_options_the_majority_answer_is_a_position():
    rows = [predicted("choice", [0.0, 1, 2], gold, str(n)) for n, gold in enumerate([0, 1, 1, 1, 2])]
    for number, row in enumerate(rows):
        row.question.criteria = {f"{name} of row {number}": None for name in row.question.criteria}
        row.question.label = f"{row.question.label} of row {number}"
    assert measure(rows, UNCALIBRATED)["majority"] == 0.6


def test_repeating_a_group_does_not_narrow_the_interval():
    def interval(copies):
        rows = [
            predicted("noul", [0.0, 1], n % 2, f"{n} {copy}", group=n)
            for n in range(40)
            for copy in range(copies)
        ]
        return measure(rows, UNCALIBRATED)["intervals"]["accuracy"]

    assert interval(10) == pytest.approx(interval(1))
    assert interval(1) == pytest.approx([0.35, 0.65], abs=0.03)


@pytest.mark.parametrize("schema_first_from", [None, 2])
def test_the_letter_baseline_is_the_stock_language_models_choice(backbone, schema_first_from):
    engine = TreeEngine(
        load_network(
            *describe_backbone(str(backbone), schema_first_from=schema_first_from), Compute.for_inference()
        )
    )
    stock, encode = AutoModelForCausalLM.from_pretrained(backbone), engine.renderer.tokenizer.encode
    predictions = [predicted("choice", [0.0] * 3, n % 3, "red " * n) for n in range(12)]
    letters.ask_by_letter(engine, predictions, 100)
    render_lettered = LetterRenderer(engine.renderer.tokenizer, engine.renderer.spec).render
    for prediction in predictions:
        (path,) = render_lettered(prediction.state, prediction.question).paths
        logits = stock(torch.tensor([flatten(path)[0]])).logits[0, -1]
        answer = torch.stack([logits[list(encode(f" {letter}"))].mean() for letter in "ABC"]).argmax()
        assert prediction.letter_is_right == (answer == prediction.gold)


def test_the_baseline_takes_a_sample_of_any_menu(backbone):
    predictions = [predicted("choice", [0.0] * 255, n, str(n)) for n in range(5)]
    LocalPredictor().ask_by_letter(fetch_model(f"base:{backbone}"), predictions, 1)
    assert measure(predictions, UNCALIBRATED)["letter_questions"] == 1


def test_each_task_gets_a_letter_baseline_however_small(backbone):
    predictions = [
        predicted("choice", [0.0] * 2, 0, str(n), task="large" if n > 2 else "small") for n in range(200)
    ]
    LocalPredictor().ask_by_letter(fetch_model(f"base:{backbone}"), predictions, 3)
    assert [own.letter_questions for own in measure(predictions, UNCALIBRATED)["tasks"].values()] == [3, 3]
