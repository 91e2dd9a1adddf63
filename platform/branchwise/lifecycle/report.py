"""The report: one HTML file that loads nothing and runs nothing. The template escapes every value."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import jinja2
import numpy as np
import torch

from branchwise.contract.json import as_text
from branchwise.contract.requests import Score
from branchwise.lifecycle.results import Evaluation
from branchwise.lifecycle.rules import Judgement
from branchwise.quality import metrics, truth
from branchwise.quality.predictions import Prediction

MOST_ERRORS = 20
MOST_CONFUSIONS = 12
MOST_QUESTIONS = 24
LARGEST_GRID = 6
CURVE_POINTS = 120

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _excerpt(content: Any, characters: int = 400) -> str:
    text = as_text(content)
    return text if len(text) <= characters else f"{text[:characters]}… ({len(text):,} characters)"


def _named(prediction: Prediction, outcome: int) -> str:
    question = prediction.question
    if isinstance(question, Score):
        return f"{outcome}: {_excerpt(question.criteria[outcome], 40)}"
    return _excerpt(question.outcomes[outcome], 80)


def _risk_curve(table: np.ndarray) -> list[list[float]]:
    risk, coverage = metrics.risk_and_coverage(table, torch.ones(len(table), 1, dtype=torch.float64))
    chosen = np.unique(np.linspace(0, len(risk) - 1, CURVE_POINTS).round().astype(int))
    return torch.cat([coverage, risk], 1)[chosen].tolist()


def _confusions(predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    """Returns, for the questions asked most, a grid of few answers or the commonest mistakes."""
    pairs: dict[tuple[str, str], Counter[tuple[str, str]]] = defaultdict(Counter)
    for prediction in predictions:
        pair = _named(prediction, prediction.gold), _named(prediction, prediction.answer)
        pairs[prediction.record.task, prediction.question_id][pair] += 1
    most_asked = heapq.nlargest(MOST_QUESTIONS, pairs.items(), lambda item: item[1].total())
    confusions = []
    for (task, question), counts in most_asked:
        answers = sorted({name for pair in counts for name in pair})
        mistakes = [(gold, answer, count) for (gold, answer), count in counts.most_common() if gold != answer]
        confusions.append(
            {
                "task": task,
                "question": question,
                "answers": answers if len(answers) <= LARGEST_GRID else None,
                "counts": counts,
                "mistakes": mistakes[:MOST_CONFUSIONS],
            }
        )
    return confusions


def _confident_errors(predictions: Sequence[Prediction], table: np.ndarray) -> list[dict[str, Any]]:
    wrong = np.flatnonzero(table["accuracy"] == 0)
    surest_first = wrong[np.argsort(-table["top"][wrong], kind="stable")]
    errors = []
    for row in surest_first[:MOST_ERRORS]:
        prediction = predictions[row]
        errors.append(
            {
                "probability": table["top"][row],
                "place": prediction.place,
                "state": _excerpt(prediction.state),
                "question": prediction.question_id,
                "answer": _named(prediction, prediction.answer),
                "label": _named(prediction, prediction.gold),
            }
        )
    return errors


def render(
    judgement: Judgement,
    predictions: list[Prediction],
    described_as: str,
    judged_on: str,
    evaluation: Evaluation | None,
) -> str:
    """Returns the page. `evaluation` is of `predictions`, whose records may not be those that were judged."""
    figures: dict[str, Any] = {}
    if evaluation:
        predictions = truth.to_judge_on(predictions, 1)
        table = metrics.tabulate(predictions, judgement.model.manifest.temperatures)
        types = metrics.rows_by("types", predictions)
        risk = {"all": _risk_curve(table)}
        if len(types) > 1:
            risk |= {name: _risk_curve(table[rows]) for name, rows in types.items()}
        figures = {
            "results": evaluation.model_dump(mode="json", exclude_unset=True),
            "risk": risk,
            "confusions": _confusions(predictions),
            "errors": _confident_errors(predictions, table),
        }
    return _TEMPLATES.get_template("report.html").render(
        judgement=judgement,
        model=judgement.model,
        data=described_as,
        judged_on=judged_on,
        now=datetime.now(UTC),
        **figures,
    )
