"""What a user wants of a question's actions, and the thresholds that hold it.

Shapes: N states, K a question's answers.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field

from branchwise.contract.records import as_outcome
from branchwise.contract.schema import Section

if TYPE_CHECKING:
    import numpy as np

DEFAULT_CONFIDENCE = 0.95
# What stands for a question's id beside the accuracy of a pair.
PAIR = "(all)"

Rate = Annotated[float, Field(gt=0, lt=1)]
Confidence = Annotated[float, Field(ge=0.5, lt=1)]
RatesByAnswer = dict[Annotated[str, BeforeValidator(as_outcome)], Rate]


class Promises(Section):
    """What the actions must hold to on new traffic."""

    error_rate: Rate | None = None
    """The largest share of the answers acted on that may be wrong, for each question that is not given costs
    too. The least sure go to `review`."""
    min_recall: dict[str, RatesByAnswer] = Field(default={})
    """By question id and answer, as in `toxic: {true: 0.9}`: of the cases that truly have that answer, the
    smallest share whose action is that answer or `review`."""
    min_precision: dict[str, RatesByAnswer] = Field(default={})
    """By question id and answer: of the cases whose action is that answer, the smallest share that truly have
    it."""
    confidence: Confidence = DEFAULT_CONFIDENCE
    """The chance that all of a question's promises hold together."""


class Target(BaseModel):
    """A rate that must hold on new traffic."""

    kind: Literal["min_recall", "min_precision", "error_rate", "accuracy"]
    """What is bounded. `accuracy` is that of a version together with the model that it escalates to."""
    answer: str | None = None
    """The answer whose recall or precision it is."""
    rate: Rate
    """The bound."""
    confidence: Confidence = DEFAULT_CONFIDENCE
    """The chance that it holds, together with the question's other promises."""

    @property
    def allowed(self) -> float:
        """The share of its cases that may fail."""
        return self.rate if self.kind == "error_rate" else 1 - self.rate

    def spell(self) -> str:
        subject = f" for {self.answer!r}" if self.answer is not None else ""
        name = {"error_rate": "an error rate", "accuracy": "an accuracy"}.get(self.kind, f"a {self.kind[4:]}")
        return f"{name} of {100 * self.rate:g}%{subject}"


class Promise(Target):
    """A target, with the threshold that meets it and the evidence for that."""

    is_implied: bool = False
    """Whether it is a recall that comes with an error rate which the commonest answer nearly meets."""
    status: Literal["proven", "estimated", "unmet"] = "unmet"
    """Only `proven` is a promise. `estimated` rests on rows that also chose something else, or on an earlier
    version. With `unmet`, the labels support no threshold."""
    threshold: float | None = None
    """The probability from which `answer` is flagged or, with no `answer`, any is acted on."""
    cases: int = 0
    """The number of labelled cases that the rate was measured on, with one for each group."""
    failures: int = 0
    """How many of those were wrong or missed."""
    more_labels: int | None = None
    """About how many more labelled rows would prove it. Null if it is proven, or if none are likely to."""
    is_agreement: bool = False
    """Whether it is about a teacher's answers, for lack of real labels."""

    def unfitted(self) -> Self:
        return self.model_validate(self.model_dump(include=set(Target.model_fields)))

    def describe(self) -> str:
        target = self.spell() + " against the teacher" * self.is_agreement
        if self.status == "proven":
            return (
                f"It promises {target} with {100 * self.confidence:g}% confidence, from "
                f"{self.failures:,} failure{'s' * (self.failures != 1)} in {self.cases:,} cases."
            )
        if self.status == "estimated":
            count = f"about {self.more_labels:,} " if self.more_labels else ""
            return (
                f"Its threshold for {target} is only an estimate, and not a promise. That takes {count}"
                "labelled rows that the model has not seen, as DATA, or the same target in the recipe, which "
                "then holds rows out for it."
            )
        more = f"That takes about {self.more_labels or 0:,} more labelled rows that chose nothing else."
        if not self.more_labels:
            more = "On these labels the model is not good enough." if self.cases else "No label speaks of it."
        if self.is_implied:
            more += (
                " The commonest answer alone nearly meets the error rate, so that must hold for each answer. "
                f"To ask less of this one, give --min-recall QUESTION={self.answer}:0.9."
            )
        return f"It cannot promise {target}. {more}"


def apply_promises(promises: Sequence[Promise], outcomes: Sequence[str], p_NK: "np.ndarray") -> "np.ndarray":
    """Returns each row's action, as the position of an answer, or K for review.

    An answer that reaches its own threshold displaces the top one, and two that do go to review. The
    thresholds of precision and error rate then send the unsure to review, which costs no recall.
    """
    import numpy as np  # recipes import this module, and their errors must not wait

    review = len(outcomes)
    flag_from_K = np.full(review, np.inf)
    act_from_K = np.zeros(review)
    for promise in promises:
        if promise.threshold is None:
            return np.full(len(p_NK), review)
        if promise.answer is None:
            act_from_K = np.maximum(act_from_K, promise.threshold)
        elif promise.answer in outcomes:
            index = outcomes.index(promise.answer)
            flag_from_K[index] = min(flag_from_K[index], promise.threshold)
            if promise.kind == "min_precision":
                act_from_K[index] = max(act_from_K[index], promise.threshold)
    is_flagged_NK = p_NK >= flag_from_K
    flags_N = is_flagged_NK.sum(1)
    chosen_N = np.where(flags_N, is_flagged_NK.argmax(1), p_NK.argmax(1))
    is_sure_N = p_NK[np.arange(len(p_NK)), chosen_N] >= act_from_K[chosen_N]
    return np.where(is_sure_N & (flags_N < 2), chosen_N, review)
