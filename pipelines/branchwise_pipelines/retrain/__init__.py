"""`branchwise retrain`: one pass from a decision log to a judged successor. This file has its result."""

from typing import Literal

from pydantic import Field

from branchwise.contract.results import ModelResult

DEFAULT_MIN_NEW = 100


class Retraining(ModelResult):
    """What a pass did. `model` is the version that it registered, or else the champion."""

    outcome: Literal["promoted", "refused", "held", "too little", "busy"]
    """`refused` is by the policy, and `held` after a rollback. With `busy`, another pass is running."""
    message: str
    """The outcome in words."""
    new: int = 0
    """How many outcomes, reviewed answers and teacher's answers were new."""
    read_until: str | None = None
    """The time up to which it read the log."""
    failed_rules: list[str] = Field(default=[])
    """The policy's rules that the version fails."""
    report: str | None = None
    """Where the version's report is."""
