"""The result of giving a model promises."""

from branchwise.contract.promises import Promise
from branchwise.lifecycle.results.evaluation import CostsResult


class FittedPromise(Promise):
    """A promise, and what its question's actions come to on the records."""

    question: str
    """The question's id."""
    handled: float
    """The share of the records whose action is not `review`."""
    flagged: float | None
    """The share whose action is `answer` or `review`. Null with no `answer`."""


class ThresholdsResult(CostsResult):
    """The costs and the promises that a model was given."""

    promises: list[FittedPromise] = []
    """The promises of each question that was given one."""
