"""Whether a cluster can do the work: checks on every node, and a tiny run to try it with."""

from dataclasses import dataclass

from branchwise.contract.results import Result


@dataclass(frozen=True)
class Finding:
    """One of the doctor's checks, on one node."""

    node: str
    """The node that was checked."""
    check: str
    """The check's name."""
    passed: bool
    """Whether it passed."""
    detail: str
    """What it found, or what to do."""


class Diagnosis(Result):
    """All of the doctor's findings, and whether every one passed."""

    passed: bool
    """Whether every check passed."""
    findings: list[Finding]
    """Each check on each node."""
