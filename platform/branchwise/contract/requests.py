"""A request: one state and any number of independent, typed questions about it."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    Field,
    StrictBool,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from branchwise.contract.json import Content, check_json

MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_STATES = 1024
IMAGES_UNSUPPORTED = "images_unsupported"
_ABSENT: Any = object()

QuestionType = Literal["choice", "score", "noul"]
TYPES: tuple[QuestionType, ...] = get_args(QuestionType)
QuestionId = Annotated[str, StringConstraints(min_length=1)]


class Choice(BaseModel):
    """Which one of these options?"""

    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[str, Content | None] = Field(min_length=1, max_length=MAX_OPTIONS)

    @property
    def outcomes(self) -> list[str]:
        return list(self.criteria)

    @field_validator("criteria", mode="before")
    @classmethod
    def _is_no_list(cls, criteria: Any) -> Any:
        """A recipe may list bare names, and the official API may not."""
        if isinstance(criteria, list):
            message = 'Input should be an object. Map each option to a description or null: {"billing": null}'
            raise PydanticCustomError("dict_type", message)
        return criteria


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
_CONTENT = {"type", "instructions", "criteria"}


def content_json(question: Question) -> bytes:
    """Returns the question as it was asked, without any label. It is quick enough to be a cache's key."""
    return question.__pydantic_serializer__.to_json(question, include=_CONTENT)


class _Document(BaseModel):
    """Unknown fields are ignored."""

    model: str | None = None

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


class StateDocument(_Document):
    """What requests and labelled records share."""

    state: Content


class QuestionsDocument(_Document):
    """What a request and a batch share."""

    x_ask: Literal["all"] | Annotated[list[QuestionId], Field(min_length=1)] | None = Field(
        default=None, exclude_if=lambda ids: ids is None
    )
    """In place of `questions`: the ids of the model's own."""
    x_explain: StrictBool = Field(default=False, exclude_if=lambda is_asked: not is_asked)
    """Whether each answer is to name the parts of the state that decided it."""
    questions: dict[QuestionId, Question] = Field(
        default_factory=lambda: _ABSENT, min_length=1, validate_default=True
    )

    @field_validator("x_ask", mode="wrap")
    @classmethod
    def _in_plain_words(cls, ids: Any, validate: Any) -> Any:
        try:
            return validate(ids)
        except ValidationError:
            raise ValueError('give a list of one or more ids, or "all"') from None

    @field_validator("questions", mode="wrap")
    @classmethod
    def _or_x_ask(cls, questions: Any, validate: Any, info: ValidationInfo) -> Any:
        # A faulty `x_ask` is not in the data, and has its own error.
        if info.data.get("x_ask", True) is None:
            if questions is _ABSENT:
                raise PydanticCustomError("missing", "Field required, or else x_ask")
            return validate(questions)
        if questions not in (_ABSENT, None, {}):
            raise ValueError("give `questions` or `x_ask`, not both")
        return {}


class Request(QuestionsDocument, StateDocument):
    """In process there is one model, so `model` may be left out."""


class WireRequest(Request):
    model: str


class BatchRequest(QuestionsDocument):
    """The same questions about many states. Without `model`, the endpoint's first model answers."""

    states: list[Content] = Field(min_length=1, max_length=MAX_STATES)
