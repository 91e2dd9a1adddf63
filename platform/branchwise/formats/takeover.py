"""What a manifest says of a student that takes questions over from its teacher, under a promise."""

from typing import Literal

from pydantic import BaseModel, Field

from branchwise.contract.answers import QuestionWarning
from branchwise.contract.json import Content
from branchwise.contract.promises import DEFAULT_CONFIDENCE, Confidence, Rate

DEFAULT_AGREEMENT = 0.98
# With fewer held-out outcomes, a question is judged by its teacher alone.
MIN_OUTCOMES = 100


class TrafficCase(BaseModel):
    """One question of a request that was drawn at random, and that no student trains on."""

    key: str
    state: Content
    teacher: str | None
    """The teacher's top answer, if it was asked."""
    label: str | None = None
    """The outcome. Cases that have one are a sample of their own."""


class LearnedQuestion(BaseModel):
    """One of a student's questions, with the threshold from which it answers and the evidence for that."""

    id: str
    key: str
    """The hash of the question as callers send it. Any other wording or menu goes to the teacher."""
    breaches: int = 0
    """How often its promise had been found broken when it was learned. After one more, it is withdrawn."""
    warnings: list[QuestionWarning] = []
    """Those that the teacher gives on every answer, and so the student too."""
    labels: int = 0
    """How many outcomes it was trained or judged on."""
    min_lead: float | None = Field(default=None, allow_inf_nan=False)
    """How far its top probability must be above the next. None leaves the question to the teacher."""
    judged_by: Literal["teacher", "outcomes"] = "teacher"
    may_differ: float | None = Field(default=None, gt=0, lt=1)
    """If outcomes judge it, the share of audited answers that may differ from the teacher's."""
    share: float = 0
    """The share of the held-out cases that the student answers."""
    cases: int = 0
    failures: int = 0
    """Those answers that differ from the teacher's or, by outcomes, that are wrong where it may be right."""
    gains: int = 0
    """By outcomes, those that are right where the teacher is wrong."""


class Takeover(BaseModel):
    """A student's promise. Its teacher is the model that it escalates to."""

    agreement: Rate = DEFAULT_AGREEMENT
    confidence: Confidence = DEFAULT_CONFIDENCE
    """That the promise holds for every question of every attempt together."""
    attempt: int = Field(default=0, ge=0)
    """How many students have been tried, with this one."""
    questions: list[LearnedQuestion] = []

    @property
    def taken(self) -> dict[str, LearnedQuestion]:
        """The questions that the student answers, by key."""
        return {question.key: question for question in self.questions if question.min_lead is not None}

    def get_audit_limit(self, may_differ: float | None) -> float:
        """Returns the share of differences that a question's audit is tested against."""
        return may_differ or 1 - self.agreement

    def describe(self, question: LearnedQuestion) -> str:
        allowed = f"{100 * (1 - self.agreement):.3g}"
        if question.min_lead is None:
            return f"{question.cases:,} held-out cases prove no threshold, so the teacher answers it."
        if question.judged_by == "teacher":
            promise = f"At most {allowed}% of all answers differ from the teacher's"
            evidence = f"{question.failures:,} of {question.cases:,} held-out cases do"
        else:
            promise = f"By outcomes, accuracy is at most {allowed} points under the teacher's"
            evidence = (
                f"it gains {question.gains:,} and loses {question.failures:,} of {question.cases:,} cases"
            )
        return f"The student can answer {question.share:.0%}. {promise}: {evidence}."
