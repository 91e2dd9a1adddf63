"""A request: one state and any number of independent, typed questions about it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StringConstraints, model_validator
from pydantic_core import PydanticCustomError

from branchwise.contract.content import Content, check_json

MAX_OPTIONS = 255
MAX_LEVELS = 10
IMAGES_UNSUPPORTED = "images_unsupported"

QuestionType = Literal["choice", "score", "noul"]
QuestionId = Annotated[str, StringConstraints(min_length=1)]


class Choice(BaseModel):
    """Which one of these options?"""

    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[str, Content | None] = Field(min_length=1, max_length=MAX_OPTIONS)

    @property
    def outcomes(self) -> list[str]:
        return list(self.criteria)


class Score(BaseModel):
    """Where on this scale? Levels run from lowest to highest."""

    type: Literal["score"]
    instructions: Content | None = None
    criteria: list[Content] = Field(min_length=1, max_length=MAX_LEVELS)

    @property
    def outcomes(self) -> list[str]:
        return [str(level) for level in range(len(self.criteria))]


class NoulCriteria(BaseModel):
    true: Content | None = None
    false: Content | None = None


class Noul(BaseModel):
    """Yes or no?"""

    type: Literal["noul"]
    instructions: Content | None = None
    criteria: NoulCriteria | None = None

    @property
    def outcomes(self) -> list[str]:
        return ["false", "true"]

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        sides = self.criteria or NoulCriteria()
        if not (self.instructions or sides.true or sides.false):
            raise ValueError("a noul needs instructions, or criteria that describe true or false")
        return self


Question = Annotated[Choice | Score | Noul, Field(discriminator="type")]


class StateDocument(BaseModel):
    """What requests and labelled records share. Unknown fields are ignored."""

    model: str | None = None
    state: Content

    @model_validator(mode="before")
    @classmethod
    def _is_json_without_images(cls, document: Any) -> Any:
        if not isinstance(document, dict):
            raise ValueError("must be a JSON object with a state and questions")
        check_json(document)
        questions = document.get("questions")
        asked = questions.values() if isinstance(questions, dict) else ()
        has_box = any(isinstance(question, dict) and question.get("type") == "box" for question in asked)
        if has_box or document.get("assets") is not None:
            raise PydanticCustomError(IMAGES_UNSUPPORTED, "images are unsupported: send no assets and no box")
        return document


class Request(StateDocument):
    """In process there is one model, so `model` may be left out."""

    questions: dict[QuestionId, Question] = Field(min_length=1)


class WireRequest(Request):
    model: str
