"""The application for a Serve configuration, and an endpoint for a single request."""

import json
import secrets
from typing import Any

from branchwise.contract.answers import Response
from branchwise.contract.schema import validated
from branchwise_serve.client.http import call
from branchwise_serve.control.keys import parse_keys
from branchwise_serve.control.routes import first_routes
from branchwise_serve.control.startup import prepare_routes
from branchwise_serve.ray.build import build
from branchwise_serve.ray.deploy import serving
from branchwise_serve.settings import ServeSettings


def application(args: dict[str, Any]) -> Any:
    settings = validated(ServeSettings, {key: value for key, value in args.items() if key != "models"})
    return build(*prepare_routes(args["models"], settings))


def ask_once(model: str, request: dict[str, Any]) -> Response:
    """Serves a model for one request, beside any endpoint that the cluster has, under a key of its own."""
    key = secrets.token_hex()
    routes = first_routes([model])
    settings = ServeSettings(key_digests=parse_keys([key], ""), max_replicas=1)
    with serving(routes, 0, settings, routes[0].model.manifest.name) as (url, _):
        return validated(Response, call(f"{url}/v1/systemone", json.dumps(request), key))
