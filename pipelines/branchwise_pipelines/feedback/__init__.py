"""Learning from a decision log: its decisions joined to their outcomes."""

from typing import Any

from pydantic import Field

from branchwise.contract.results import ModelResult, Result
from branchwise.formats.dataset import Split


class OutcomesAdded(Result):
    """How many of a file's outcomes were stored, and how many of its rows had none."""

    stored: int
    """The number of outcomes stored."""
    blank: int
    """The number of rows that had no outcome yet, and were skipped."""


class Matching(Result):
    """How a log's outcomes matched its decisions."""

    decisions: int
    """The number of logged decisions that were read."""
    outcomes: dict[str, int]
    """Their counts, by what became of them."""
    unmatched: dict[str, int]
    """The counts of the unmatched, by the reason."""
    examples: list[dict[str, Any]] = Field(default=[])
    """Some of the outcomes that matched nothing, each with its `reason`."""


class LiveReport(Matching):
    """How each version is doing on each question in live traffic."""

    drifted: bool
    """Whether a version that is still answering shows drift in its latest period or, for accuracy, its latest
    with 50 judged answers."""
    questions: list[dict[str, Any]]
    """For each version and question: `accuracy` and `ece` of the `judged` answers, `drift`, and the same for
    each of its `periods`. An answer is judged if it has an outcome and its top answer was acted on, or if it
    has a label and was not open to exploration."""


class LoggedRecords(Matching):
    """Where a log's records and their recipe were written, and what each split holds."""

    out: str
    """The folder that was written. Its `unmatched.jsonl` lists the outcomes that were not used."""
    recipe: str
    """The recipe that retrains on the records."""
    splits: dict[Split, dict[str, Any]]
    """For each split: the time that it runs `from`, and counts of its `records` and of what is `labelled`."""


class CostEstimate(ModelResult):
    """What a candidate would have cost on logged traffic, question by question."""

    trained_on: int
    """The number of logged requests that were left out because the model trained on their states."""
    questions: list[dict[str, Any]]
    """For each question: the model's mean `cost` (with no costs, its error rate), the `logged_cost` of the
    versions that answered, their `difference`, and 95% `intervals`. The guard and exploration are left out of
    both."""


class Erasure(Result):
    """How much was erased from a log, and the ids that had no decision in it."""

    decisions: int
    """The number of decisions removed."""
    outcomes: int
    """The number of outcomes removed."""
    not_found: list[str]
    """The request ids that had no decision in the log."""
