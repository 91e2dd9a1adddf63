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
from branchwise.quality import metrics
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
    """For the questions that are asked most: a grid of few answers, or the commonest mistakes."""
    pairs: dict[tuple[str, str], Counter[tuple[str, str]]] = defaultdict(Counter)
    for p in predictions:
        pairs[p.record.task, p.question_id][_named(p, p.gold), _named(p, p.answer)] += 1
    found = []
    for (task, question), counts in heapq.nlargest(
        MOST_QUESTIONS, pairs.items(), lambda item: item[1].total()
    ):
        answers = sorted({name for pair in counts for name in pair})
        found.append(
            {
                "task": task,
                "question": question,
                "answers": answers if len(answers) <= LARGEST_GRID else None,
                "counts": counts,
                "mistakes": [(*p, n) for p, n in counts.most_common() if p[0] != p[1]][:MOST_CONFUSIONS],
            }
        )
    return found


def _confident_errors(predictions: Sequence[Prediction], table: np.ndarray) -> list[dict[str, Any]]:
    wrong = np.flatnonzero(table["accuracy"] == 0)
    return [
        {
            "probability": table["top"][row],
            "place": (p := predictions[row]).place,
            "state": _excerpt(p.state),
            "question": p.question_id,
            "answer": _named(p, p.answer),
            "label": _named(p, p.gold),
        }
        for row in wrong[np.argsort(-table["top"][wrong], kind="stable")[:MOST_ERRORS]]
    ]


def render(
    judgement: Judgement,
    predictions: list[Prediction],
    described_as: str,
    judged_on: str,
    evaluation: Evaluation | None,
) -> str:
    """`evaluation` is of `predictions`, which may be for other records than the judgement was."""
    figures: dict[str, Any] = {}
    if evaluation:
        table = metrics.tabulate(predictions, judgement.model.manifest.temperatures)
        types = metrics.rows_by("types", predictions)
        figures = {
            "results": evaluation.dump(),
            "risk": {"all": _risk_curve(table)}
            | {name: _risk_curve(table[rows]) for name, rows in types.items() if len(types) > 1},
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
