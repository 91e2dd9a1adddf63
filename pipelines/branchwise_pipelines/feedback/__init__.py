"""Learning from a decision log: its decisions joined to their outcomes."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from branchwise.contract.promises import Target
from branchwise.contract.results import Interval, ModelResult, Result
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


class LivePeriod(Result):
    """One version's answers to one question over a span of time."""

    model_config = ConfigDict(serialize_by_alias=True)

    start: str = Field(serialization_alias="from")
    """The time of the first, under the key `from`."""
    decisions: int
    """The number of answers."""
    judged: int
    """How many have an outcome of acting on the top answer, or a label and no chance of exploration."""
    confidence: float
    """The mean top probability."""
    flagged: float
    """The share of states that the guard flagged."""
    intervals: dict[str, Interval]
    """The 95% intervals of `accuracy` and `ece`."""
    accuracy: float | None = None
    """That of the judged answers."""
    ece: float | None = None
    """Their calibration error."""
    drift: list[str] | None = None
    """What differs from calibration. Null if the version has no profile of the question."""


class LiveQuestion(LivePeriod, ModelResult):
    """All of one version's answers to one question."""

    question: str
    """The question's id."""
    to: str
    """The time of the last."""
    usual_accuracy: float | None
    """The accuracy at calibration, if that had real labels."""
    periods: list[LivePeriod]
    """The same figures, period by period."""


class LivePromise(Target, ModelResult):
    """Whether one of a version's promises holds, as far as the outcomes show."""

    question: str
    """The question's id, or `(all)` for the accuracy of a version that escalates."""
    status: Literal["holds", "broken", "unknown"]
    """A promise that holds is ever called `broken` with a chance of at most 1 - `confidence`. With `unknown`,
    the decisions that could break it have no outcomes, or no labels."""
    cases: int
    """The number of decisions that count for or against it."""
    measured: float | None
    """Their rate, to compare with `rate`."""
    trusts_silence: bool
    """Whether every outcome was a mistake, so that an action with no outcome is taken to be right."""

    def describe(self) -> str:
        subject = f"{self.model}, {self.question}: the promise of {self.spell()}"
        if self.measured is None:
            return f"{subject} cannot be judged, for lack of outcomes of the decisions that could break it."
        verdicts = {"holds": "holds", "broken": "is broken", "unknown": "cannot be judged without labels"}
        caveat = " Only mistakes were reported, so the rest count as right." * self.trusts_silence
        return f"{subject} {verdicts[self.status]}: {self.measured:.1%} in {self.cases:,} cases.{caveat}"


class LiveReport(Matching):
    """How each version is doing on each question in live traffic."""

    drifted: bool
    """Whether a version that is still answering shows drift in its latest period or, for accuracy, its latest
    with 50 judged answers."""
    questions: list[LiveQuestion]
    """The figures of each version and question."""
    promises: list[LivePromise]
    """The promises of the versions that answered."""


class LoggedRecords(Matching):
    """Where a log's records and their recipe were written, and what each split holds."""

    out: str
    """The folder that was written. Its `unmatched.jsonl` lists the outcomes that were not used."""
    recipe: str
    """The recipe that retrains on the records."""
    splits: dict[Split, dict[str, Any]]
    """For each split: the time that it runs `from`, and counts of its `records` and of what is `labelled`."""


class QuestionCost(Result):
    """What one question would have cost. The guard and exploration are left out of both sides."""

    question: str
    """The question's id."""
    has_costs: bool
    """Whether the candidate has costs for it. If not, an error costs 1."""
    decisions: int
    """The number of logged answers that have an outcome."""
    cost: float
    """The candidate's mean cost."""
    logged_cost: float
    """That of the versions that answered."""
    difference: float
    """The first less the second."""
    intervals: dict[str, Interval]
    """The 95% intervals of those three."""


class CostEstimate(ModelResult):
    """What a candidate would have cost on logged traffic, question by question."""

    trained_on: int
    """The number of logged requests that were left out because the model trained on their states."""
    questions: list[QuestionCost]
    """The figures of each question."""


class Erasure(Result):
    """How much was erased from a log, and the ids that had no decision in it."""

    decisions: int
    """The number of decisions removed."""
    outcomes: int
    """The number of outcomes removed."""
    not_found: list[str]
    """The request ids that had no decision in the log."""
