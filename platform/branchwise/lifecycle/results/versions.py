"""The results of the gate, and of the registry's commands."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from branchwise.contract.results import Measured, ModelResult, Result


@dataclass(frozen=True)
class Rule:
    """One rule of a policy, as it applied to one model."""

    name: str
    """The rule's name, which starts with its key in the policy."""
    passed: bool
    """Whether the rule holds."""
    detail: str
    """The figures that decided it."""


class Verdict(Measured):
    """Whether a model meets a policy."""

    champion: str | None
    """The version that it was compared with."""
    passed: bool
    """Whether every rule holds."""
    rules: list[Rule]
    """Each rule that was applied."""
    notes: list[str]
    """Remarks that do not change the verdict."""
    cross_validated: bool = Field(default=False, exclude_if=lambda is_so: not is_so)
    """Whether it was judged on training records, each answered by a fit that had not seen it."""

    @property
    def failed_rules(self) -> list[str]:
        return [f"{rule.name}: {rule.detail}" for rule in self.rules if not rule.passed]

    @property
    def explanation(self) -> str:
        """The notes and the failed rules, one on each line."""
        heading = [] if self.passed else [f"{self.model} fails these rules:"]
        return "\n".join([*self.notes, *heading, *(f"  {rule}" for rule in self.failed_rules)])


class Promotion(Verdict):
    """The gate's verdict, and whether the alias moved."""

    alias: str
    """The alias that was to be moved."""
    promoted: bool
    """Whether the alias now names the version."""
    report: str
    """Where the HTML report is."""


class Rollback(ModelResult):
    """The version that an alias went back to, and the one that it left."""

    alias: str
    """The alias that was moved back to `model`."""
    undone: str | None
    """The version that held the alias until now."""
    notes: list[str] = []
    """The answers whose names change for callers."""


class History(Result):
    """The moves of a model's aliases, oldest first."""

    history: list[dict[str, Any]]
    """Each move, with its `action`, `alias`, `version`, `previous`, `who`, `when`, `reason` and
    `failed_rules`."""


class VersionSummary(ModelResult):
    """One registered version, as a list shows it."""

    name: str
    """The registered model's name."""
    version: int
    """The version's number."""
    aliases: list[str]
    """The aliases that point at it."""
    created: str
    """When it was registered."""
    run_id: str
    """The id of its MLflow run."""
    source: str
    """Where MLflow keeps its files."""
    temperature: float
    """Its overall temperature."""
    metrics: dict[str, float]
    """Its recorded metrics, such as `test.accuracy`."""
    digest: str | None
    """The checksum of its files."""
    gate: str | None
    """The gate's latest verdict on it."""


class VersionList(Result):
    """Every registered version."""

    models: list[VersionSummary]
    """Every registered version."""


class VersionDetails(VersionSummary):
    """One registered version, with its backbone, its questions and its manifest."""

    backbone: str
    """The backbone's name."""
    questions: dict[str, dict[str, Any]]
    """The questions that it trained on, by id, with their costs."""
    manifest: dict[str, Any]
    """The checkpoint's manifest."""


class Exported(ModelResult):
    """The version that was exported, and the folder that holds it."""

    out: str
    """The folder that was written."""


class Snapshot(Result):
    """A backbone that was copied from the hub, and where the copy is."""

    backbone: str
    """The backbone's hub id."""
    revision: str | None
    """The commit that was copied."""
    snapshot: str
    """Where the copy is."""


class CanaryStarted(ModelResult):
    """The version that is now tried out, and its share of the requests."""

    share: float
    """The share of the alias's requests that it gets."""
    is_shadow: bool
    """Whether it only sees those requests, and callers never get its answers."""
    report: str | None = None
    """Where the gate's HTML report is. A shadow is not judged."""
    failed_rules: list[str] = []
    """The gate's rules that it was forced past."""


class CanaryStopped(Result):
    """The version that was being tried out, if there was one."""

    stopped: str | None
    """The version whose trial was ended, if there was one."""
