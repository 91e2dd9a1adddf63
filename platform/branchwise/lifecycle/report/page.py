"""The report: one HTML file that loads nothing and runs nothing. The template escapes every value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Self

import jinja2
import numpy as np

from branchwise.lifecycle.report.passages import mark_spans
from branchwise.lifecycle.report.questions import QuestionSection, excerpt, outcome_name
from branchwise.lifecycle.report.sentences import describe_baselines, describe_handling
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.rules import Judgement
from branchwise.quality import metrics, truth
from branchwise.quality.predictions import Prediction

MAX_ERRORS = 20
_BREAK = re.compile(r"[_/]|\.(?=[a-z])|[^_/.\s]{17,}")
_PIECE_CHARACTERS = 6
_MAX_UNBROKEN_NAME = 12


def _split_name(name: str) -> list[str]:
    """Splits a name where it may wrap: after an underscore, a slash or a dot, and inside a very long word."""
    if len(name) <= _MAX_UNBROKEN_NAME:
        return [name]
    cuts = [
        cut
        for run in _BREAK.finditer(name)
        for cut in reversed(range(run.end(), run.start(), -_PIECE_CHARACTERS))
    ]
    return [name[start:end] for start, end in pairwise([0, *cuts, len(name)])]


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"describe_handling": describe_handling, "describe_baselines": describe_baselines}
_TEMPLATES.globals |= {"excerpt": excerpt, "outcome_name": outcome_name, "mark_spans": mark_spans}
_TEMPLATES.globals["split_name"] = _split_name


@dataclass(frozen=True)
class ConfidentError:
    probability: float
    prediction: Prediction


def list_confident_errors(predictions: Sequence[Prediction], table: np.ndarray) -> list[ConfidentError]:
    wrong = np.flatnonzero(table["accuracy"] == 0)
    rows = wrong[np.argsort(-table["top"][wrong], kind="stable")][:MAX_ERRORS]
    return [ConfidentError(table["top"][row], predictions[row]) for row in rows]


@dataclass(frozen=True)
class Report:
    """A page's contents, without most predictions, so that it is small enough to send to another node."""

    name: str
    contents: dict[str, Any]

    @classmethod
    def build(
        cls,
        judgement: Judgement,
        predictions: list[Prediction],
        described_as: str,
        judged_on: str,
        evaluation: Evaluation | None,
    ) -> Self:
        """`evaluation` is of `predictions`, whose records may not be those that were judged."""
        manifest = judgement.model.manifest
        contents: dict[str, Any] = {
            "manifest": manifest,
            "verdict": judgement.verdict,
            "judged_questions": len(judgement.predictions),
            "checks": judgement.checks,
            "differences": judgement.differences,
            "data": described_as,
            "judged_on": judged_on,
            "now": datetime.now(UTC),
        }
        if evaluation:
            predictions = truth.select_judged(predictions, 1)
            table = metrics.tabulate(predictions, manifest.temperatures)
            contents["results"] = evaluation
            contents["errors"] = list_confident_errors(predictions, table)
            contents["sections"] = {
                name: QuestionSection.build([predictions[row] for row in rows], table[rows])
                for name, rows in metrics.rows_by_question(predictions).items()
            }
        return cls(judgement.model.name, contents)

    def html(self, version: str | None = None) -> str:
        """`version` is the model's label, if it was registered after it was judged."""
        uri = f"models:/{version}" if version else self.contents["verdict"].model
        return _TEMPLATES.get_template("report.html").render(
            name=version or self.name, uri=uri, **self.contents
        )
