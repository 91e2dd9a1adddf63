"""Answers, and the formulas that derive them from a question's probabilities."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from branchwise.contract.json import Content
from branchwise.contract.requests import Choice, Noul, Question

Action = Annotated[str | None, Field(exclude_if=lambda action: action is None)]
"""What the model's costs for this question say to do, if it has any."""

AnsweredBy = Annotated[str | None, Field(exclude_if=lambda name: name is None)]
"""The model that gave the answer, where a version escalates."""

EscalationReason = Literal["unsure", "off_topic", "unfamiliar", "untrained"]
Escalated = Annotated[EscalationReason | None, Field(exclude_if=lambda reason: reason is None)]
"""Why the larger model gave the answer, if it did."""


class QuestionWarning(BaseModel):
    type: Literal["untrained_question", "untrained_option", "costs_lost", "escalation_failed"]
    message: str


QuestionWarnings = Annotated[list[QuestionWarning], Field(exclude_if=lambda warnings: not warnings)]


class ChoiceAnswer(BaseModel):
    type: Literal["choice"] = "choice"
    choice: str
    confidence: float
    probabilities: dict[str, float]
    x_action: Action = None
    x_warnings: QuestionWarnings = Field(default_factory=list)
    x_model: AnsweredBy = None
    x_escalated: Escalated = None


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


class NoulAnswer(BaseModel):
    type: Literal["noul"] = "noul"
    noul: float
    x_action: Action = None
    x_warnings: QuestionWarnings = Field(default_factory=list)
    x_model: AnsweredBy = None
    x_escalated: Escalated = None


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


def question_warnings(response: Response) -> list[str]:
    """Returns the type of each warning on an answer."""
    return [warning.type for answer in response.answers.values() for warning in answer.x_warnings]


def _peak(probabilities: Sequence[float]) -> int:
    """Returns the position of the top probability. A tie goes to the first option or the lowest level."""
    return probabilities.index(max(probabilities))


def _clamp(confidence: float) -> float:
    return min(1.0, max(0.0, confidence))


def choice_confidence(probabilities: Sequence[float]) -> float:
    """Returns how far the top probability has come from uniform towards 1."""
    count = len(probabilities)
    return 1.0 if count == 1 else _clamp((max(probabilities) * count - 1) / (count - 1))


def score_confidence(probabilities: Sequence[float]) -> float:
    """Returns 1 minus the spread about the top level, relative to a uniform answer's about the middle."""
    count = len(probabilities)
    peak = _peak(probabilities)
    if count == 1:
        return 1.0
    spread = sum(p * abs(level - peak) for level, p in enumerate(probabilities))
    uniform_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return _clamp(1 - spread / uniform_spread)


def probabilities_of(answer: Answer) -> dict[str, float]:
    """Returns the answer's probabilities, in the order of its question's outcomes."""
    if isinstance(answer, NoulAnswer):
        return {"false": 1 - answer.noul, "true": answer.noul}
    return answer.probabilities


def top_of(answer: Answer) -> tuple[str, float]:
    """Returns the most probable outcome and its probability."""
    return max(probabilities_of(answer).items(), key=lambda pair: pair[1])


def answer(question: Question, probabilities: Sequence[float]) -> Answer:
    """Builds the typed answer from `probabilities`, which follow the order of `question.outcomes`."""
    if isinstance(question, Noul):
        return NoulAnswer(noul=probabilities[1])
    outcomes = question.outcomes
    by_outcome = dict(zip(outcomes, probabilities, strict=True))
    if isinstance(question, Choice):
        return ChoiceAnswer(
            choice=outcomes[_peak(probabilities)],
            confidence=choice_confidence(probabilities),
            probabilities=by_outcome,
        )
    return ScoreAnswer(
        score=sum(level * p for level, p in enumerate(probabilities)),
        confidence=score_confidence(probabilities),
        probabilities=by_outcome,
        legend=dict(zip(outcomes, question.criteria, strict=True)),
    )
