"""Learning from a decision log: its decisions joined to their outcomes."""

from typing import Any

from pydantic import Field

from branchwise.formats.dataset import Split
from branchwise.lifecycle.results import ModelResult, Result


class OutcomesAdded(Result):
    """How many of a file's outcomes were stored, and how many of its rows had none."""

    stored: int
    blank: int


class Matching(Result):
    """How a log's outcomes matched its decisions."""

    decisions: int
    outcomes: dict[str, int]
    """Their counts, by what became of them."""
    unmatched: dict[str, int]
    """The counts of the unmatched, by the reason."""
    examples: list[dict[str, Any]] = Field(default=[])


class LiveReport(Matching):
    """How each version is doing on each question in live traffic."""

    drifted: bool
    questions: list[dict[str, Any]]


class LoggedRecords(Matching):
    """Where a log's records and their recipe were written, and what each split holds."""

    out: str
    recipe: str
    splits: dict[Split, dict[str, Any]]


class CostEstimate(ModelResult):
    """What a candidate would have cost on logged traffic, question by question."""

    trained_on: int
    questions: list[dict[str, Any]]


class Erasure(Result):
    """How much was erased from a log, and the ids that had no decision in it."""

    decisions: int
    outcomes: int
    not_found: list[str]
