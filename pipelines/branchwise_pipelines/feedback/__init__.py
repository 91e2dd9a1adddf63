"""Learning from a decision log: its decisions joined to their outcomes."""

from typing import Any

from pydantic import Field

from branchwise.formats.dataset import Split
from branchwise.lifecycle.results import ModelResult, Result


class OutcomesAdded(Result):
    stored: int
    blank: int


class Matching(Result):
    """How a log's outcomes matched its decisions."""

    decisions: int
    outcomes: dict[str, int]
    """By what became of them."""
    unmatched: dict[str, int]
    """By the reason."""
    examples: list[dict[str, Any]] = Field(default=[])


class LiveReport(Matching):
    drifted: bool
    questions: list[dict[str, Any]]


class LoggedRecords(Matching):
    out: str
    recipe: str
    splits: dict[Split, dict[str, Any]]


class CostEstimate(ModelResult):
    trained_on: int
    questions: list[dict[str, Any]]


class Erasure(Result):
    decisions: int
    outcomes: int
    not_found: list[str]
