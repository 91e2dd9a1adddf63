"""OpenAI's envelope for the same three kinds of question: its requests, its answers and its errors."""

import json
from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    PrivateAttr,
    StrictBool,
    Tag,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError
from starlette.responses import JSONResponse

from branchwise.contract.answers import Wire
from branchwise.contract.json import as_text, check_json
from branchwise.contract.requests import IMAGES_UNSUPPORTED, MAX_LEVELS, MAX_OPTIONS, WireRequest
from branchwise_serve.ingress.refusal import Refusal

MAX_QUESTIONS = 400
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# The tags of the unions below, which pydantic puts in a fault's path and no caller has sent.
_TEXT = "(text)"
_LIST = "(list)"
# In any other list, a path also has each item's type after its position.
_PLAIN_ITEMS = ("choices", "levels")


class TextPart(BaseModel):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class JsonPart(BaseModel):
    type: Literal["input_json"]
    data: dict[str, Any] | list[Any]


def _no_image(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") == "input_image":
        raise PydanticCustomError(IMAGES_UNSUPPORTED, "images are unsupported: send text or JSON")
    return part


_TEXT_OR_LIST = Discriminator(lambda value: _LIST if isinstance(value, list) else _TEXT)
Part = Annotated[TextPart | RefusalPart | JsonPart, Field(discriminator="type"), BeforeValidator(_no_image)]
Parts = Annotated[
    Annotated[str, Tag(_TEXT)] | Annotated[list[Part], Field(fail_fast=True), Tag(_LIST)],
    _TEXT_OR_LIST,
]


def _content(parts: str | list[Part]) -> Any:
    """Returns what a System One caller would have sent: text, the one JSON value, or a list of both."""
    if isinstance(parts, str):
        return parts
    values = [part.data if isinstance(part, JsonPart) else part.text for part in parts]
    if all(isinstance(value, str) for value in values):
        return "\n".join(map(str, values))
    return values[0] if len(values) == 1 else values


class InputMessage(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def turn(self) -> dict[str, Any]:
        return {"role": self.role, "content": _content(self.content)}


class FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def turn(self) -> dict[str, Any]:
        return self.model_dump()


class CustomToolCall(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str

    def turn(self) -> dict[str, Any]:
        return self.model_dump()


class ToolOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts

    def turn(self) -> dict[str, Any]:
        return {"type": self.type, "call_id": self.call_id, "output": _content(self.output)}


InputItem = Annotated[
    InputMessage | FunctionCall | CustomToolCall | ToolOutput,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class _Question(BaseModel):
    name: str | None = None
    instructions: Parts


class PredicateQuestion(_Question):
    type: Literal["predicate"]

    @field_validator("instructions")
    @classmethod
    def _asks_something(cls, instructions: Any) -> Any:
        if not _content(instructions):
            raise ValueError("a predicate needs instructions")
        return instructions

    def asked(self) -> dict[str, Any]:
        return {"type": "noul", "instructions": _content(self.instructions)}

    def answered(self, answer: Wire) -> Wire:
        return {"probability": answer["noul"]}


class ChoiceValue(BaseModel):
    value: str | bool
    description: str | None = None

    @field_validator("value", mode="before")
    @classmethod
    def _keeps_its_type(cls, value: Any) -> Any:
        if not isinstance(value, str | bool):
            raise ValueError("must be a string or a boolean")
        return value


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: list[ChoiceValue] = Field(min_length=2, max_length=MAX_OPTIONS)

    @field_validator("choices")
    @classmethod
    def _are_unique(cls, choices: list[ChoiceValue]) -> list[ChoiceValue]:
        if len({choice.value for choice in choices}) < len(choices):
            raise ValueError("each value must be unique")
        return choices

    def _by_option(self) -> dict[str, ChoiceValue]:
        options = {as_text(choice.value): choice for choice in self.choices}
        if len(options) == len(self.choices):
            return options
        # It has both true and "true", which only quotes tell apart.
        return {json.dumps(choice.value, ensure_ascii=False): choice for choice in self.choices}

    def asked(self) -> dict[str, Any]:
        criteria = {option: choice.description for option, choice in self._by_option().items()}
        return {"type": "choice", "instructions": _content(self.instructions) or None, "criteria": criteria}

    def answered(self, answer: Wire) -> Wire:
        options = self._by_option()
        return {
            "choice": options[answer["choice"]].value,
            "confidence": answer["confidence"],
            "probabilities": [
                {"value": choice.value, "probability": answer["probabilities"][option]}
                for option, choice in options.items()
            ],
        }


class ScoreLevel(BaseModel):
    label: str
    description: str | None = None


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: list[ScoreLevel] = Field(min_length=1, max_length=MAX_LEVELS)

    def asked(self) -> dict[str, Any]:
        criteria = [
            f"{level.label}: {level.description}" if level.description else level.label
            for level in self.levels
        ]
        return {"type": "score", "instructions": _content(self.instructions) or None, "criteria": criteria}

    def answered(self, answer: Wire) -> Wire:
        return {
            "score": answer["score"],
            "confidence": answer["confidence"],
            "probabilities": [
                {"value": index, "label": level.label, "probability": answer["probabilities"][str(index)]}
                for index, level in enumerate(self.levels)
            ],
        }


AnyQuestion = Annotated[PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class DecisionRequest(BaseModel):
    """The body of POST /v1/decisions. Unknown fields are ignored."""

    model: str
    input: Annotated[
        Annotated[str, Tag(_TEXT)]
        | Annotated[list[InputItem], Field(min_length=1, fail_fast=True), Tag(_LIST)],
        _TEXT_OR_LIST,
    ]
    questions: Annotated[list[AnyQuestion], Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)]
    x_explain: StrictBool = False
    _request: WireRequest = PrivateAttr()

    @model_validator(mode="before")
    @classmethod
    def _is_json(cls, document: Any) -> Any:
        check_json(document)
        return document

    @model_validator(mode="after")
    def _translated(self) -> Self:
        """While it is parsed, which for a large body is off the event loop."""
        questions = dict(zip(self._ids(), (question.asked() for question in self.questions), strict=True))
        document = {"model": self.model, "state": self._state(), "questions": questions}
        self._request = WireRequest.model_validate(document | {"x_explain": self.x_explain})
        return self

    @property
    def request(self) -> WireRequest:
        return self._request

    def _state(self) -> Any:
        if isinstance(self.input, str):
            return self.input
        turns = [item.turn() for item in self.input]
        # A model that trained on plain texts has never seen one wrapped in a message.
        return turns[0]["content"] if len(turns) == 1 and turns[0].get("role") == "user" else turns

    def _ids(self) -> list[str]:
        """Returns each question's name, by which outcomes and `--explore` know it, or else its position."""
        counts = Counter(question.name for question in self.questions)
        return [
            name if name and counts[name] == 1 and not name.isdigit() else str(position)
            for position, name in enumerate(question.name for question in self.questions)
        ]

    def reply(self, response: Wire) -> str:
        """Returns the reply that says what a System One response says."""
        answers = []
        for question_id, question in zip(self._request.questions, self.questions, strict=True):
            answer = response["answers"][question_id]
            kind = {"type": question.type, "name": question.name}
            answers.append(kind | question.answered(answer) | _extensions(answer))
        tokens = response["usage"]["input_tokens"]
        usage = {
            "input_tokens": tokens,
            "output_tokens": 0,
            "total_tokens": tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        reply = {"model": response["model"], "answers": answers, "usage": usage} | _extensions(response)
        return json.dumps(reply, ensure_ascii=False)


def _extensions(document: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if key.startswith("x_")}


def _param(location: list[str | int]) -> str | None:
    """Returns a fault's path as OpenAI writes one, such as questions[0].choices."""
    path = ""
    for before, step in pairwise(location):
        is_a_type = isinstance(before, int) and not path.endswith(_PLAIN_ITEMS, 0, path.rfind("["))
        if isinstance(step, int):
            path += f"[{step}]"
        elif not (is_a_type or step in (_TEXT, _LIST)):
            path += f".{step}"
    return path.removeprefix(".") or None


def error_response(refusal: Refusal) -> JSONResponse:
    """Returns the refusal as OpenAI's clients read one. They know an invalid field as status 400."""
    status = refusal.status
    message = refusal.message
    param = None
    if refusal.faults:
        status = 400
        param = _param(refusal.faults[0]["loc"])
        message = ": ".join(filter(None, [param, refusal.faults[0]["msg"]]))
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    error = {"message": message, "type": kind, "param": param, "code": refusal.error_type}
    return JSONResponse({"error": error}, status, refusal.headers())
