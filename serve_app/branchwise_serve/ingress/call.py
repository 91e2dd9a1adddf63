"""One HTTP call and its reply. Starlette's own accessors would cost more than the words' answer."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from branchwise.formats.decision_log import new_request_id

# The listener puts these in the scope. Serve's proxy does not.
ARRIVED = "branchwise.arrived"
WHOLE_BODY = "branchwise.body"

Headers = list[tuple[bytes, bytes]]


class Call:
    """A request, with what the ingress notes of it on the way."""

    __slots__ = ("arrived", "digest", "headers", "held_bytes", "http", "logged")

    def __init__(self, http: Request) -> None:
        scope = http.scope
        self.http = http
        self.headers: dict[bytes, bytes] = dict(reversed(scope["headers"]))
        """The first of each name."""
        self.arrived: float = scope.get(ARRIVED) or time.monotonic()
        self.logged: dict[str, Any] = {"request_id": new_request_id(), "model": "", "status": 499}
        self.digest: str | None = None
        """Its key's."""
        self.held_bytes = 0

    @property
    def content_length(self) -> int:
        return int(self.headers.get(b"content-length", 0))


class JsonReply(Response):
    """A reply with status 200, from bytes."""

    status_code = 200
    background = None

    def __init__(self, body: bytes, headers: Headers) -> None:
        self.body = body
        self.raw_headers = [
            (b"content-length", b"%d" % len(body)),
            (b"content-type", b"application/json"),
            *headers,
        ]
