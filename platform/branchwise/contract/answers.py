"""Answers and responses, as callers get them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from branchwise.contract.json import Content

Wire = dict[str, Any]
"""A request, a response or an answer, as JSON holds it."""

Action = Annotated[str | None, Field(exclude_if=lambda action: action is None)]
"""What the model's costs for this question say to do, if it has any."""

AnsweredBy = Annotated[str | None, Field(exclude_if=lambda name: name is None)]
"""Who gave the answer, where a version has a words tier or escalates."""
WORDS_SUFFIX = ":words"

EscalationReason = Literal[
    "unsure", "off_topic", "unfamiliar", "untrained", "audit", "withdrawn", "unavailable"
]
Escalated = Annotated[EscalationReason | None, Field(exclude_if=lambda reason: reason is None)]
"""Why the larger model gave the answer, if it did."""


class QuestionWarning(BaseModel):
    type: Literal[
        "untrained_question",
        "untrained_option",
        "merged_option",
        "costs_lost",
        "escalation_failed",
        "not_explained",
    ]
    message: str


QuestionWarnings = Annotated[list[QuestionWarning], Field(exclude_if=lambda warnings: not warnings)]


class Span(BaseModel):
    """A part of the caller's state that decided an answer."""

    path: list[str | int] = Field(default=[], exclude_if=lambda path: not path)
    """The keys and indices that lead to its value in a JSON state."""
    text: str
    start: int | None = Field(default=None, exclude_if=lambda start: start is None)
    end: int | None = Field(default=None, exclude_if=lambda end: end is None)
    """Where it is in its text, in Unicode code points. A whole value, such as a column's, has neither."""
    effect: float
    """How far the top answer's probability falls without it."""
    together: bool = Field(default=False, exclude_if=lambda is_so: not is_so)
    """Whether the effect is that of leaving out all the answer's spans at once."""


Explanation = Annotated[list[Span] | None, Field(exclude_if=lambda spans: spans is None)]
"""With `x_explain`, the spans that decided the answer, the strongest first."""


class ChoiceAnswer(BaseModel):
    type: Literal["choice"] = "choice"
    choice: str
    confidence: float
    probabilities: dict[str, float]
    x_action: Action = None
    x_warnings: QuestionWarnings = Field(default_factory=list)
    x_model: AnsweredBy = None
    x_escalated: Escalated = None
    x_explanation: Explanation = None


class ScoreAnswer(BaseModel):
    type: Literal["score"] = "score"
    score: float
    confidence: float
    probabilities: dict[str, float]
    legend: dict[str, Content]
    x_action: Action = None
    x_warnings: QuestionWarnings = Field(default_factory=list)
    x_model: AnsweredBy = None
    x_escalated: Escalated = None
    x_explanation: Explanation = None


class NoulAnswer(BaseModel):
    type: Literal["noul"] = "noul"
    noul: float
    x_action: Action = None
    x_warnings: QuestionWarnings = Field(default_factory=list)
    x_model: AnsweredBy = None
    x_escalated: Escalated = None
    x_explanation: Explanation = None


Answer = Annotated[ChoiceAnswer | ScoreAnswer | NoulAnswer, Field(discriminator="type")]


class Usage(BaseModel):
    input_tokens: int = Field(ge=0)
    output_tokens: int = 0


class StateWarning(BaseModel):
    type: Literal["script", "length", "novelty", "off_topic"]
    message: str


class Response(BaseModel):
    model: str
    answers: dict[str, Answer]
    usage: Usage
    x_warnings: list[StateWarning] = Field(default=[], exclude_if=lambda warnings: not warnings)


def get_probabilities(answer: Answer | Wire) -> dict[str, float]:
    """Returns the answer's probabilities, in the order of its question's outcomes."""
    fields = answer if isinstance(answer, dict) else vars(answer)
    return fields.get("probabilities") or {"false": 1 - fields["noul"], "true": fields["noul"]}


def find_top(answer: Answer | Wire) -> tuple[str, float]:
    """Returns the most probable outcome and its probability."""
    chances = get_probabilities(answer)
    outcome = max(chances, key=chances.__getitem__)
    return outcome, chances[outcome]
