"""The OpenAPI document, from the same models that check requests and build responses."""

from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from branchwise import __version__
from branchwise.contract.answers import Response, Usage
from branchwise.contract.requests import MAX_STATES, BatchRequest, WireRequest
from branchwise.formats.decision_log import Outcomes
from branchwise_serve.ingress.openai_envelope import DecisionRequest
from branchwise_serve.ingress.status import EndpointStatus
from branchwise_serve.observability.learning import Learning

_REFUSALS = {
    400: "An unknown model or question id, images, a corrupt compressed body, or too many tokens",
    401: "A missing or wrong key",
    404: "The endpoint keeps no decision log",
    408: "The body was too slow to arrive",
    413: f"A body over 32 MiB, or a batch of over {MAX_STATES:,} states",
    415: "Another content type or encoding",
    422: "An invalid request",
    429: "The key's rate limit",
    500: "The model failed",
    503: "No replica can answer, or the store did not",
    529: "The queue is full",
}
_OF_A_BODY = (400, 401, 408, 413, 415, 422, 429, 500, 503, 529)
# For the contract's fields, each of which means the same in every model that has it.
_MEANINGS = {
    "state": "The text or JSON to decide about",
    "states": "The texts or JSON values to decide about",
    "instructions": "The question, in words",
    "criteria": "A Choice's options, a Score's levels from the lowest, or what true and false mean",
    "choice": "The most probable option",
    "score": "The expected level, from 0",
    "noul": "The probability of yes",
    "probabilities": "The calibrated probability of each option or level",
    "confidence": "How peaked the probabilities are, from 0 to 1. It is not the chance of being right",
    "legend": "Each level, as it was sent",
    "x_ask": 'In place of questions: the ids of the model\'s own questions, or "all"',
    "x_explain": "Whether each answer is to name the parts of the state that decided it",
    "x_explanation": "With x_explain, the parts of the state that decided the answer, the strongest first",
    "x_action": "What the model's costs for this question say to do, if it has any",
    "x_warnings": "Reasons to doubt the answer, such as an unfamiliar state or an untrained question",
    "x_model": "Who gave the answer, where a version has a words tier or escalates",
    "x_escalated": "Why the larger model gave the answer, if it did",
    "path": "The keys and indices that lead to the span's value in a JSON state",
    "start": "Where the span starts in its text, in Unicode code points. A whole value has none",
    "end": "Where the span ends in its text. The code point at this index is not part of it",
    "effect": "How far the top answer's probability falls without the span",
    "together": "Whether the effect is that of leaving out all the answer's spans at once",
}


class ModelCard(BaseModel):
    name: str
    description: str
    release_date: str = Field(json_schema_extra={"format": "date"})
    x_questions: dict[str, dict[str, Any]] = Field(description="The questions that it trained on, by id")


class OpenAiModel(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(BaseModel):
    models: list[ModelCard] = Field(min_length=1)
    object: Literal["list"]
    data: list[OpenAiModel] = Field(description="The same names, for OpenAI's clients")


class BatchResult(Response):
    x_request_id: str | None = Field(default=None, description="With a decision log, the id for outcomes")
    x_logged: bool | None = Field(default=None, description="With a decision log, whether it has this result")


class BatchResponse(BaseModel):
    results: list[BatchResult] = Field(min_length=1)
    total_usage: Usage


class Stored(BaseModel):
    stored: int


class ErrorDetail(BaseModel):
    error_type: str
    message: str


class Error(BaseModel):
    detail: ErrorDetail


class Fault(BaseModel):
    loc: list[str | int] = Field(min_length=1)
    msg: str
    type: str


class Invalid(BaseModel):
    detail: list[Fault] = Field(min_length=1)


class DecisionReply(BaseModel):
    model: str
    answers: list[dict[str, Any]]
    usage: dict[str, Any]


class OpenAiErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAiError(BaseModel):
    error: OpenAiErrorDetail


def _body(kind: type[BaseModel] | None) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"} if kind else {"type": "object"}
    return {"content": {"application/json": {"schema": schema}}}


def _operation(
    summary: str, kind: type[BaseModel] | None, *refusals: int, error: type[BaseModel] = Error
) -> dict[str, Any]:
    responses = {}
    for status in (200, *refusals):
        names = ["x-typesafe-request-id"]
        if status in (429, 503, 529):
            names += ["retry-after", "retry-after-ms"]
        headers = {name: {"required": True, "schema": {"type": "string"}} for name in names}
        description = summary if status == 200 else _REFUSALS[status]
        body = _body({200: kind, 422: Invalid}.get(status, error))
        responses[str(status)] = {"description": description, "headers": headers, **body}
    return {"summary": summary, "responses": responses}


def _add_meanings(schemas: dict[str, Any]) -> None:
    for title, schema in schemas.items():
        for name, field in schema.get("properties", {}).items():
            if name in _MEANINGS and title != Learning.__name__:  # its `state` is its own
                field.setdefault("description", _MEANINGS[name])


def document(model_names: list[str], has_keys: bool) -> dict[str, Any]:
    requests = (WireRequest, BatchRequest, Outcomes, DecisionRequest)
    replies = (Response, BatchResponse, Stored, ModelList, DecisionReply, EndpointStatus)
    errors = (Error, Invalid, OpenAiError)
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in requests + replies + errors],
        ref_template="#/components/schemas/{model}",
    )
    _add_meanings(schemas["$defs"])
    request, batch = schemas["$defs"]["WireRequest"], schemas["$defs"]["BatchRequest"]
    for named in (request, schemas["$defs"]["DecisionRequest"]):
        named["properties"]["model"]["enum"] = model_names
    batch["properties"]["model"]["enum"] = [*model_names, None]
    request["oneOf"] = batch["oneOf"] = [
        {"required": ["questions"], "properties": {"x_ask": {"type": "null"}}},
        {"required": ["x_ask"], "properties": {"x_ask": {"type": ["string", "array"]}, "questions": False}},
    ]
    guarded: dict[str, Any] = {"security": [{"key": []}] if has_keys else []}
    deciding = _operation("Answer typed questions about one state", Response, *_OF_A_BODY)
    batching = _operation("Answer the same questions about many states", BatchResponse, *_OF_A_BODY)
    statuses = [status for status in _OF_A_BODY if status != 422]
    as_openai = _operation("The same, for OpenAI's clients", DecisionReply, *statuses, error=OpenAiError)
    storing = _operation("Say how logged decisions turned out", Stored, *_OF_A_BODY, 404)
    listing = _operation("The names that `model` may take, and their questions", ModelList, 401)
    describing = _operation("One of those, for OpenAI's clients", OpenAiModel, 401, 404, error=OpenAiError)
    describing["responses"]["404"]["description"] = "An unknown model"
    describing["parameters"] = [
        {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    ]
    reporting = _operation("Versions, canaries, replicas and alerts", EndpointStatus, 401, 503)
    text = {"text/plain": {"schema": {"type": "string"}}}
    metrics = {"200": {"description": "Prometheus metrics", "content": text}}

    def post(operation: dict[str, Any], kind: type[BaseModel]) -> dict[str, Any]:
        return {"post": {**operation, **guarded, "requestBody": {"required": True, **_body(kind)}}}

    return {
        "openapi": "3.1.0",
        "info": {"title": "Branchwise", "version": __version__},
        "paths": {
            "/v1/systemone": post(deciding, WireRequest),
            "/v1/systemone/batch": post(batching, BatchRequest),
            "/v1/decisions": post(as_openai, DecisionRequest),
            "/v1/outcomes": post(storing, Outcomes),
            "/v1/models": {"get": listing | guarded},
            "/v1/models/{model}": {"get": describing | guarded},
            "/status": {"get": reporting | guarded},
            "/health": {"get": _operation("The endpoint is alive", None)},
            "/ready": {"get": _operation("Every model can answer", None, 503)},
            "/metrics": {"get": {"summary": "Prometheus metrics", "responses": metrics}},
        },
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
