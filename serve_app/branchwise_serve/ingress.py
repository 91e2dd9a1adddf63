"""The HTTP routes. They validate, pick a model and hand over; the ingress itself loads no model."""

import asyncio
import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from ray import serve
from ray.serve.exceptions import BackPressureError
from starlette.exceptions import HTTPException

from branchwise.errors import TokenLimitError, suggest
from branchwise_serve.listening import listen_on_node_address_only
from branchwise_serve.wire import Refusal, parse, read_body, refusal

READY_TIMEOUT_S = 2
_ROUTING_ERRORS = {404: "not_found", 405: "method_not_allowed"}

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Listing:
    """How one served model appears to callers."""

    names: Sequence[str]
    description: str
    release_date: str


def _headers() -> dict[str, str]:
    return {"x-typesafe-request-id": f"req_{uuid.uuid4().hex}"}


def _refuse(_: Request, error: Exception) -> Response:
    headers = _headers()
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        message = f"{error.detail}. The routes are POST /v1/systemone, GET /v1/models and GET /ready."
        error = refusal(error.status_code, _ROUTING_ERRORS.get(error.status_code, "api_usage_error"), message)
    assert isinstance(error, Refusal)
    if error.status in (503, 529):
        headers |= {"retry-after": "1", "retry-after-ms": "1000"}
    return JSONResponse({"detail": error.detail}, error.status, headers)


@serve.ingress()
class Ingress:
    def __init__(self, listings: Sequence[Listing], *replicas: Any) -> None:
        listen_on_node_address_only()
        self._listings = listings
        self._replicas = replicas
        self._by_name: Mapping[str, Any] = {
            name: handle for listing, handle in zip(listings, replicas, strict=True) for name in listing.names
        }

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.post("/v1/systemone")(self.decide)
        app.get("/v1/models")(self.models)
        app.get("/ready")(self.ready)
        app.add_exception_handler(Refusal, _refuse)
        app.add_exception_handler(HTTPException, _refuse)
        return app

    async def decide(self, http: Request) -> Response:
        request = await asyncio.to_thread(parse, *await read_body(http))
        if request.model not in self._by_name:
            name = request.model[:100]
            raise refusal(400, "api_usage_error", f"Unknown model {name!r}. {suggest(name, self._by_name)}")
        try:
            answered = await self._by_name[request.model].decide.remote(request)
        except BackPressureError:
            raise refusal(529, "overloaded", "The queue is full. Try again shortly.") from None
        except Exception:
            logger.exception("A replica failed to answer")
            raise refusal(
                500, "internal_error", "The model failed to answer. See the server's log."
            ) from None
        if isinstance(answered, TokenLimitError):
            raise refusal(400, "max_tokens_exceeded", f"max_tokens_exceeded: {answered}")
        headers = _headers() | {"x-branchwise-pack-requests": str(answered.pack_requests)}
        return Response(answered.body, media_type="application/json", headers=headers)

    async def models(self) -> Response:
        models = [
            {"name": name, "description": listing.description, "release_date": listing.release_date}
            for listing in self._listings
            for name in listing.names
        ]
        return JSONResponse({"models": models}, headers=_headers())

    async def ready(self) -> Response:
        try:
            async with asyncio.timeout(READY_TIMEOUT_S):
                await asyncio.gather(*(handle.ready.remote() for handle in self._replicas))
        except Exception:
            raise refusal(503, "unavailable", "No replica can answer yet.") from None
        return JSONResponse({"ready": True}, headers=_headers())
