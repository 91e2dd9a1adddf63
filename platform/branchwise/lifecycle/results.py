"""What each step of a version's life returns. A result's dump is its command's `--json`."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

HEADLINE = ("accuracy", "nll", "brier", "ece")

Interval = list[float]
Checks = dict[str, dict[str, Any]]
"""Each check's figures, by its name. A check that can fail has `passed`."""


class Result(BaseModel):
    """The base of every command's result."""

    def dump(self) -> dict[str, Any]:
        """Returns the result as JSON values. A field that was never set is left out."""
        return self.model_dump(mode="json", exclude_unset=True)


class ModelResult(Result):
    """A result that is about one model."""

    model: str


class Metrics(Result):
    """The figures of some questions. One that has no meaning for them is not set."""

    questions: int
    accuracy: float
    nll: float
    brier: float
    rps: float | None = None
    mean_error: float | None = None
    first_option: float
    letter_logits: float | None = None
    macro_f1: float
    ece: float
    auroc: float | None = None
    confident_errors: float
    automatable: float
    majority: float
    letter_questions: int
    intervals: dict[str, Interval]
    bins: list[dict[str, int | float]]


class CostSweep(Result):
    """What acting on one question's costs comes to, and what other thresholds would."""

    question: str
    questions: int
    cost: float
    interval: Interval | None
    expected_cost: float
    top_answer_cost: float
    best_constant_cost: float
    actions: dict[str, float]
    probability_of: str | None = None
    bands: list[dict[str, Any]] = []
    threshold: float | None = None
    threshold_sweep: list[list[float]] = []
    coverage_sweep: list[list[float]] = []
    review_sweep: list[list[float]] = []


class Evaluation(Metrics, ModelResult):
    """A model's metrics on some records: overall, and in each cut that the records have."""

    temperature: float
    finer_temperatures: dict[str, float]
    error_rate: float
    tasks: dict[str, Metrics]
    types: dict[str, Metrics]
    option_counts: dict[str, Metrics]
    state_lengths: dict[str, Metrics]
    slices: dict[str, Metrics] = {}
    turns: dict[str, Metrics] = {}
    flagged: float | None = None
    costs: list[CostSweep]
    trained_on: int | None = None
    checks: Checks = {}
    report: str | None = None


class CheckResult(ModelResult):
    """The figures of each check that ran on a model."""

    checks: Checks

    @property
    def failed(self) -> list[str]:
        return [name for name, figures in self.checks.items() if figures.get("passed") is False]


class CostsResult(ModelResult):
    """The costs that a model was given, and what they come to on the records."""

    thresholds: list[dict[str, Any]] = []
    """The thresholds that an error rate gave."""
    costs: list[CostSweep]


@dataclass(frozen=True)
class Rule:
    """One rule of a policy, as it applied to one model."""

    name: str
    passed: bool
    detail: str


class Verdict(ModelResult):
    """Whether a model meets a policy."""

    champion: str | None
    """The version that it was compared with."""
    passed: bool
    rules: list[Rule]
    notes: list[str]

    @property
    def failed_rules(self) -> list[str]:
        return [f"{rule.name}: {rule.detail}" for rule in self.rules if not rule.passed]


class Promotion(Verdict):
    """The gate's verdict, and whether the alias moved."""

    alias: str
    promoted: bool
    """Whether the alias now names the version."""
    report: str


class Rollback(ModelResult):
    """The version that an alias went back to, and the one that it left."""

    alias: str
    undone: str | None


class History(Result):
    """The moves of a model's aliases, oldest first."""

    history: list[dict[str, Any]]


class VersionSummary(ModelResult):
    """One registered version, as a list shows it."""

    name: str
    version: int
    aliases: list[str]
    created: str
    run_id: str
    source: str
    temperature: float
    metrics: dict[str, float]
    digest: str | None
    gate: str | None


class VersionList(Result):
    """Every registered version."""

    models: list[VersionSummary]


class VersionDetails(VersionSummary):
    """One registered version, with its backbone, its questions and its manifest."""

    backbone: str
    questions: dict[str, dict[str, Any]]
    manifest: dict[str, Any]


class Exported(ModelResult):
    """The version that was exported, and the folder that holds it."""

    out: str


class Snapshot(Result):
    """A backbone that was copied from the hub, and where the copy is."""

    backbone: str
    revision: str | None
    snapshot: str


class CanaryStarted(ModelResult):
    """The version that is now tried out, and its share of the requests."""

    share: float
    is_shadow: bool


class CanaryStopped(Result):
    """The version that was being tried out, if there was one."""

    stopped: str | None
