"""Whether a cluster can do the work: checks on every node, and a tiny run to try it with."""

from dataclasses import dataclass

from branchwise.lifecycle.results import Result


@dataclass(frozen=True)
class Finding:
    """One of the doctor's checks, on one node."""

    node: str
    check: str
    passed: bool
    detail: str


class Diagnosis(Result):
    """All of the doctor's findings, and whether every one passed."""

    passed: bool
    findings: list[Finding]
