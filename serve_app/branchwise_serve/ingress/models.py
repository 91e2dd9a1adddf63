"""Telling callers the names that `model` may take."""

from typing import Any

from branchwise.errors import suggest
from branchwise_serve.ingress.refusal import Refusal
from branchwise_serve.ingress.view import View
from branchwise_serve.settings import APP_NAME


def describe_unknown(view: View, name: str) -> str:
    name = name[:100]
    return f"Unknown model {name!r}. {suggest(name, view.names)}"


def _write_card(view: View, name: str) -> dict[str, Any]:
    route = view.table.routes[view.names[name]]
    model = route.model
    backbone = model.manifest.spec.backbone.name.rsplit("/")[-1]
    return {
        "name": name,
        "description": f"{model.name}, a decision model on {backbone}",
        "release_date": f"{model.manifest.created:%Y-%m-%d}",
        "x_questions": route.known_as.questions.listing(),
    }


def describe_as_openai(view: View, name: str) -> dict[str, Any]:
    if name not in view.names:
        raise Refusal(404, "model_not_found", describe_unknown(view, name))
    created = view.table.routes[view.names[name]].model.manifest.created
    return {"id": name, "object": "model", "created": int(created.timestamp()), "owned_by": APP_NAME}


def list_models(view: View) -> dict[str, Any]:
    """TypeSafe's clients read `models`, and OpenAI's read `data`."""
    return {
        "models": [_write_card(view, name) for name in view.names],
        "object": "list",
        "data": [describe_as_openai(view, name) for name in view.names],
    }
